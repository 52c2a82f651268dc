"""The native back end: torchvision's own kernels, with the least that makes them safe."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.core.private import autocast_off
from deform_compat.core.torch_dispatcher import dispatch_key
from deform_compat.core.torch_state import allows_reduced_matmul, device_type
from deform_compat.native import widened
from deform_compat.native.kernels import kernel_for, misses_current_stream, overflows, survives_nan
from deform_compat.operators.backend import Backend, Rounding
from deform_compat.operators.base import Tensors
from deform_compat.operators.conv import nonfinite, stock
from deform_compat.operators.conv.call import ConvCall, too_long_for_float32
from deform_compat.operators.conv.plain import on_lower_edge
from deform_compat.operators.conv.samples import random_conv


class NativeConv(Backend[ConvCall]):
    name = "native"

    def __init__(self, exact: bool) -> None:
        self._exact = exact  # False returns torchvision's values even where they are inaccurate

    def reasons(self, call: ConvCall) -> list[str]:
        if stock.unusable:
            return [stock.unusable]
        if error := stock.import_error():
            return [f"torchvision does not import ({error})"]
        device = device_type(call.input)
        reasons = self._dtype_reasons(call) if device == "cpu" else []
        if not _has_kernel(stock.FORWARD, device):
            reasons.append(f"this torchvision has no kernel for {device}")
        elif call.training and not _has_kernel(stock.BACKWARD, device):
            reasons.append(f"this torchvision has no backward kernel for {device}")
        if overflows(call):
            reasons.append("the call is too large for torchvision's 32-bit indices")
        if self._exact:
            reasons += too_long_for_float32(call)
        if device == "cuda" and misses_current_stream(call.input.device):
            reasons.append("torchvision before 0.29 launches only on the default stream")
        if call.training and device != "cpu" and self._must_be_deterministic(call):
            reasons.append("torchvision's backward is not deterministic")
        return reasons

    def when_forced(self, call: ConvCall) -> NativeConv:
        if call.input.dtype == torch.float16:
            return self if call.fast else _INEXACT
        return _INEXACT if too_long_for_float32(call) else self

    def yields(self, call: ConvCall) -> bool:
        return self._needs_float32(call)

    def rounding(self, call: ConvCall) -> Rounding:
        return Rounding(allows_reduced_matmul(call.input.device.type), positions=True)

    def forward(self, call: ConvCall) -> Tensor:
        if self._needs_float32(call):
            return widened.forward(call, self.forward)
        if call.input.is_cpu and _offsets_are_safe(call):
            return _forward(call)
        return _guarded_forward(call, keep=False)[0]

    def forward_keeping(self, call: ConvCall) -> tuple[Tensor, Tensor | None]:
        """Keeps the safe offsets, if it had to make them."""
        if call.input.is_cpu or self._needs_float32(call):
            return self.forward(call), None
        return _guarded_forward(call, keep=True)

    def backward(self, call: ConvCall, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
        return self.backward_with(None, call, grad, wanted)

    def backward_with(
        self, kept: Any, call: ConvCall, grad: Tensor, wanted: Sequence[bool]
    ) -> Tensors:
        if self._needs_float32(call):
            return widened.backward(call, grad, wanted, self.backward)
        return _backward(_for_backward(call, kept), grad)

    def batched_backward(self, call: ConvCall, grad: Tensor) -> Tensors | None:
        """torch loops over the operator, as it does for stock."""
        if call.zero_edge or self._needs_float32(call):
            return None
        arguments = stock.arguments_of(_for_backward(call, None))
        return stock.in_call_order(stock.overload(stock.BACKWARD)(grad, *arguments))

    def _needs_float32(self, call: ConvCall) -> bool:
        """Off a CPU, half types that torchvision refuses or spoils take its float32 kernel."""
        return not call.input.is_cpu and bool(self._dtype_reasons(call))

    def _dtype_reasons(self, call: ConvCall) -> list[str]:
        dtype = call.input.dtype
        if dtype not in HALF_DTYPES:
            return []
        if dtype == torch.bfloat16:
            return ["torchvision has no bfloat16 kernel"]
        if call.offset.dtype != dtype or (call.mask is not None and call.mask.dtype != dtype):
            return ["torchvision needs offset and mask in the input's dtype"]
        if self._exact:
            return ["torchvision's float16 coordinates are inaccurate"]
        if call.input.is_cpu and not cpu_multiplies_float16():
            return ["this torch has no float16 matrix product on a CPU"]
        return []

    def _must_be_deterministic(self, call: ConvCall) -> bool:
        if not torch.are_deterministic_algorithms_enabled():
            return False
        # With warn_only, torchvision computes the call, so the default mode owes its bits.
        owes_bits = not (call.fast or self._needs_float32(call))
        return not (owes_bits and torch.is_deterministic_algorithms_warn_only_enabled())


BACKEND, _INEXACT = NativeConv(exact=True), NativeConv(exact=False)


def _guarded_forward(call: ConvCall, keep: bool) -> tuple[Tensor, Tensor | None]:
    """The forward tests a coordinate before it makes an address of it. Only NaN slips through."""
    if survives_nan(call):
        return _forward(_at_storage_start(call)), None
    offset = nonfinite.finite_and_bounded(call) if keep else nonfinite.finite(call)
    output = _forward(_at_storage_start(call._replace(offset=offset)))
    return nonfinite.mark_nan_samples(output, call), offset


def _for_backward(call: ConvCall, offset: Tensor | None) -> ConvCall:
    """The backward makes an address of any coordinate, and a huge one overflows past its test."""
    if offset is None:
        if call.input.is_cpu and _offsets_are_safe(call):
            return call
        offset = (nonfinite.bounded if survives_nan(call) else nonfinite.finite_and_bounded)(call)
    return _at_storage_start(call._replace(offset=offset))


def _offsets_are_safe(call: ConvCall) -> bool:
    """Only on a CPU is it free to look."""
    half = call.offset.dtype == torch.float16  # for which old versions have no aminmax
    low, high = torch.aminmax(call.offset.float() if half else call.offset)
    return bool(low.item() >= -nonfinite.SAFE_OFFSET and high.item() <= nonfinite.SAFE_OFFSET)


def _at_storage_start(call: ConvCall) -> ConvCall:
    """The kernel itself copies a tensor that is not contiguous."""
    if not kernel_for(call).ignores_storage_offset:
        return call
    input, offset, mask = (
        t.clone() if t is not None and t.storage_offset() and t.is_contiguous() else t
        for t in (call.input, call.offset, call.mask)
    )
    return call.with_tensors((input, offset, call.weight, call.bias, mask))


def _forward(call: ConvCall) -> Tensor:
    key = dispatch_key(device_type(call.input))
    if call.bias is None and key == "CPU":
        call = call.with_tensors(
            (*call[:3], _zeros(call.weight.size(0), call.input.dtype), call.mask)
        )
    output: Tensor = stock.run(stock.FORWARD, key, *stock.arguments_of(call))
    return output


@functools.lru_cache(maxsize=64)  # making one is felt in a tiny call
def _zeros(length: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(length, dtype=dtype, device="cpu")


def _backward(call: ConvCall, grad: Tensor) -> Tensors:
    key = dispatch_key(device_type(call.input))
    input, weight, offset, mask, bias = stock.run(
        stock.BACKWARD, key, grad, *stock.arguments_of(call)
    )
    if call.zero_edge:
        offset = offset.masked_fill(on_lower_edge(call), 0)
    return input, offset, weight, bias, mask


@functools.cache
def cpu_multiplies_float16() -> bool:
    one = torch.ones(1, 1, dtype=torch.float16, device="cpu")
    with suppress(RuntimeError), autocast_off():
        one.addmm(one, one)
        return True
    return False


def _has_kernel(operator: str, device_type: str) -> bool:
    if device_type == "xpu":
        _wake_xpu_kernels()
    return stock.has_kernel(operator, dispatch_key(device_type))


@functools.cache
def _wake_xpu_kernels() -> None:
    """torch's XPU build registers its kernels for these operators on their first call."""
    with suppress(RuntimeError), torch.no_grad():
        call = random_conv(batch=1, device="xpu")
        arguments = stock.arguments_of(call)
        stock.run(stock.BACKWARD, "XPU", stock.run(stock.FORWARD, "XPU", *arguments), *arguments)
