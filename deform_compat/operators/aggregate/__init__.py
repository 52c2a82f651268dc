"""``deform_aggregate``, the operator of DCNv3 and DCNv4."""

import math
from typing import Any, ClassVar

from torch import Tensor

from deform_compat.operators.aggregate import samples
from deform_compat.operators.aggregate.call import (
    AggregateCall,
    check_limits,
    validate,
    whole_scale,
)
from deform_compat.operators.aggregate.decomposition import decomposition
from deform_compat.operators.aggregate.reference import reference, tap_positions
from deform_compat.operators.base import Crop, Operator, Role, in_float64
from deform_compat.operators.bilinear import near_whole_pixels
from deform_compat.operators.crops import window_crops

_IMAGE, _MAP = {0: "batch", 1: "height", 2: "width"}, {0: "batch", 1: "rows", 2: "columns"}


class Aggregate(Operator[AggregateCall]):
    name, short_name = "deform_aggregate", "aggregate"
    roles: ClassVar = {"input": Role.DATA, "offset": Role.COORDINATE, "mask": Role.COORDINATE}
    options: ClassVar = {
        **dict.fromkeys(("kernel_size", "stride", "padding", "dilation"), "int[]"),
        **{"groups": "int", "offset_scale": "float", "remove_center": "bool"},
    }
    free_axes: ClassVar = {"input": _IMAGE, "offset": _MAP, "mask": _MAP}
    cases, factors = samples.CASES, ("input offset", "mask")

    check_limits = staticmethod(check_limits)
    validate = staticmethod(validate)
    reference = staticmethod(reference)
    decomposition = staticmethod(decomposition)
    sample = staticmethod(samples.random_aggregate)

    def options_of(self, call: AggregateCall) -> tuple[Any, ...]:
        return (*call.window, call.groups, call.offset_scale, call.remove_center)

    def flops(self, call: AggregateCall) -> int:
        return 2 * math.prod(call.output_shape) * call.taps  # as a depthwise conv2d's

    def extent(self, call: AggregateCall) -> float:
        """A product with the scale is rounded, unless that is a whole power of two."""
        if whole_scale(call) and math.frexp(abs(call.offset_scale))[0] == 0.5:
            return 0
        (kh, kw), _, _, (dh, dw) = call.window
        offset = call.offset.detach().cpu().float().abs().nan_to_num()
        reach = max(kh * dh, kw * dw) / 2 + (float(offset.max()) if offset.numel() else 0)
        return min(abs(call.offset_scale) * reach, max(call.image_size))

    def kinks(self, call: AggregateCall, distance: float) -> dict[str, Tensor]:
        call = in_float64(call)
        close = near_whole_pixels(tap_positions(call), call.offset.permute(0, 3, 1, 2), distance)
        return {"offset": close.permute(0, 2, 3, 1)}

    def crops(self, call: AggregateCall) -> list[Crop]:
        return window_crops(call, 3, tap_positions)


AGGREGATE = Aggregate()
