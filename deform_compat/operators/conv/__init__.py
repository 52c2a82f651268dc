"""``deform_conv2d``."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from deform_compat.operators.base import Crop, Operator, Role, in_float64
from deform_compat.operators.bilinear import near_whole_pixels
from deform_compat.operators.conv import samples
from deform_compat.operators.conv.call import ConvCall, validate
from deform_compat.operators.conv.decomposition import decomposition
from deform_compat.operators.conv.normalize import normalize
from deform_compat.operators.conv.reference import reference, tap_positions
from deform_compat.operators.crops import window_crops
from deform_compat.settings import state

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
    optional, factors = ("bias", "mask"), ("input offset mask", "weight")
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

    validate = staticmethod(validate)
    reference = staticmethod(reference)
    decomposition = staticmethod(decomposition)
    sample = staticmethod(samples.random_conv)
    normalize = staticmethod(normalize)

    def options_of(self, call: ConvCall) -> tuple[Any, ...]:
        _, stride, padding, dilation = call.window
        return stride, padding, dilation, call.zero_edge, call.fast

    def bind(self, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return super().bind({"zero_edge": False, "fast": state.settings.fast, **named})

    def flops(self, call: ConvCall) -> int:
        return 2 * math.prod(call.output_shape) * math.prod(call.weight.shape[1:])  # as conv2d's

    def kinks(self, call: ConvCall, distance: float) -> dict[str, Tensor]:
        call = in_float64(call)
        return {"offset": near_whole_pixels(tap_positions(call), call.offset, distance)}

    def crops(self, call: ConvCall) -> list[Crop]:
        return window_crops(call, 1, tap_positions)


CONV = Conv()
