"""``deform_conv2d``. Graphs hold it as torchvision's operator wherever that can express it."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.core.torch_state import is_compiling, untraced
from deform_compat.operators import base
from deform_compat.operators.base import Contender, Excerpt, Operator, Role, Tensors
from deform_compat.operators.bilinear import near_whole_pixels
from deform_compat.operators.conv import samples, spellings, stock
from deform_compat.operators.conv.call import ConvCall, too_long_for_float32, validate
from deform_compat.operators.conv.plain import plain_form
from deform_compat.operators.conv.reference import reference, tap_positions
from deform_compat.operators.excerpts import window_excerpts
from deform_compat.operators.window import Layer
from deform_compat.startup import state

_MAP = {-4: "batch", -2: "rows", -1: "columns"}


class Conv(Operator[ConvCall]):
    name, short_name = "deform_conv2d", "conv"
    roles: ClassVar = {
        "input": Role.DATA,
        "offset": Role.COORDINATE,
        "weight": Role.DATA,
        "bias": Role.DATA,
        "mask": Role.COORDINATE,
    }
    optional = ("bias", "mask")
    options: ClassVar = {
        **dict.fromkeys(("stride", "padding", "dilation"), "SymInt[]"),
        **dict.fromkeys(("zero_edge", "fast"), "bool"),
    }
    free_axes: ClassVar = {
        "input": {-4: "batch", -2: "height", -1: "width"},
        "offset": _MAP,
        "mask": _MAP,
    }
    cases = samples.CASES
    typical = cases["64 channels"]
    benchmarks: ClassVar = {"models": samples.MODEL_LAYERS, "other": samples.OTHER_LAYERS}

    validate = staticmethod(validate)
    reference = staticmethod(reference)
    plain_form = staticmethod(plain_form)
    sample = staticmethod(samples.random_conv)
    in_call_ranks = staticmethod(spellings.in_call_ranks)
    prepare = staticmethod(spellings.prepare)
    finish = staticmethod(spellings.finish)

    def options_of(self, call: ConvCall) -> tuple[Any, ...]:
        _, stride, padding, dilation = call.window
        return stride, padding, dilation, call.zero_edge, call.fast

    def read(self, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return super().read({"zero_edge": False, "fast": state.settings.fast, **named})

    def is_fast(self, options: Sequence[Any]) -> bool:
        return bool(options[-1])

    def stock_skips_autocast(self, tensors: Sequence[Any]) -> bool:
        input, offset, weight, _, mask = tensors
        if any(t is not None and t.dtype != input.dtype for t in (offset, weight, mask)):
            return False
        device = input.device.type
        return device != "cuda" if is_compiling() else not stock.casts_under_autocast(device)

    def flops(self, call: ConvCall, wanted: Sequence[bool] | None = None) -> int:
        """The matrix products, which are ``conv2d``'s."""
        products = 1 if wanted is None else (wanted[0] or wanted[1] or wanted[4]) + wanted[2]
        return products * 2 * math.prod(call.output_shape) * math.prod(call.weight.shape[1:])

    def recorded(self, call: ConvCall) -> Tensor:
        return _as_stock(call) if _stock_expresses(call) else Operator.recorded(self, call)

    def recorded_backward(self, call: ConvCall, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
        if not _stock_expresses(call):
            return Operator.recorded_backward(self, call, grad, wanted)
        found = stock.in_call_order(stock.overload(stock.BACKWARD)(grad, *stock.arguments_of(call)))
        return tuple(gradient if want else None for gradient, want in zip(found, wanted))

    def exported(self, call: ConvCall) -> Tensor:
        if stock.import_error() or not (state.installed or stock.has_kernel(stock.FORWARD, "CPU")):
            return plain_form(call)
        dtype = call.input.dtype
        mixed = any(t is not None and t.dtype != dtype for t in call.tensors)
        if state.settings.backend == "native" and not (mixed or dtype == torch.bfloat16):
            return _as_stock(call)
        # torchvision's own kernel may get this call, and would refuse or spoil it.
        with untraced():
            is_too_long = too_long_for_float32(call)
        if is_too_long:
            return plain_form(call)
        if dtype in HALF_DTYPES:
            return _as_stock(base.converted(call, Tensor.float)).to(dtype)
        return _as_stock(call)

    def decomposition(self, call: ConvCall) -> Tensor:
        # The edge rule changes no output, and this one needs no second copy of the image.
        return plain_form(call._replace(zero_edge=True))

    def to_saved(self, call: ConvCall) -> Tensors:
        """As torchvision does, since a checkpoint may be recomputed after ``unpatch()``."""
        input, offset, weight, bias, mask = call[:5]
        mask = input.new_empty((input.shape[0], 1)) if mask is None else mask
        bias = input.new_empty(weight.size(0)) if bias is None else bias
        return input, weight, offset, mask, bias

    def from_saved(self, saved: Sequence[Any]) -> Tensors:
        return stock.in_call_order(saved)

    def kinks(self, call: ConvCall, distance: float) -> dict[str, Tensor]:
        call = base.in_float64(call)
        return {"offset": near_whole_pixels(tap_positions(call), call.offset, distance)}

    def excerpts(self, call: ConvCall) -> list[Excerpt]:
        return window_excerpts(call, 1, tap_positions)

    def benchmark_call(self, layer: Layer, **options: Any) -> ConvCall:
        names = ("in_channels", "out_channels", "groups", "offset_groups", "mask")
        return self.sample(**{k: getattr(layer, k) for k in names}, **layer.common(), **options)

    def yardsticks(self, call: ConvCall) -> dict[str, Contender]:
        _, stride, padding, dilation = call.window
        function = functools.partial(
            functional.conv2d, stride=stride, padding=padding, dilation=dilation, groups=call.groups
        )
        return {"conv2d": Contender(function, (call.input, call.weight, call.bias))}


def _stock_expresses(call: ConvCall) -> bool:
    """Its operator has no arguments for these, so its kernel takes them from the patch."""
    return state.installed and not call.zero_edge and call.fast == state.settings.fast


def _as_stock(call: ConvCall) -> Tensor:
    output: Tensor = torch.ops.torchvision.deform_conv2d(*stock.arguments_of(call))
    return output


CONV = Conv()
