"""``deform_aggregate``, the operator of DCNv3 and DCNv4."""

import math
from typing import Any, ClassVar

from torch import Tensor

from deform_compat.core.arguments import Sizes
from deform_compat.operators.aggregate import samples
from deform_compat.operators.aggregate.call import (
    AggregateCall,
    AggregateOptions,
    AggregateTensors,
    check_limits,
    validate,
    whole_scale,
)
from deform_compat.operators.aggregate.decomposition import decomposition
from deform_compat.operators.aggregate.reference import reference, tap_positions
from deform_compat.operators.base import Crop, Operator, Role
from deform_compat.operators.bilinear import near_whole_pixels
from deform_compat.operators.calls import in_float64
from deform_compat.operators.crops import window_crops

_IMAGE_AXES = {0: "batch", 1: "height", 2: "width"}
_OUTPUT_AXES = {0: "batch", 1: "rows", 2: "columns"}


class Aggregate(Operator[AggregateTensors, AggregateOptions, AggregateCall]):
    name = "deform_aggregate"
    short_name = "aggregate"
    roles: ClassVar = {"input": Role.DATA, "offset": Role.COORDINATE, "mask": Role.COORDINATE}
    option_schema: ClassVar = {
        "kernel_size": "int[]",
        "stride": "int[]",
        "padding": "int[]",
        "dilation": "int[]",
        "groups": "int",
        "offset_scale": "float",
        "remove_center": "bool",
    }
    factors = ({"input", "offset"}, {"mask"})
    free_axes: ClassVar = {"input": _IMAGE_AXES, "offset": _OUTPUT_AXES, "mask": _OUTPUT_AXES}
    axes_before_channels: ClassVar = {"input": 2, "offset": 2, "mask": 2}
    cases = samples.CASES

    def check_limits(self, tensors: AggregateTensors, options: AggregateOptions) -> None:
        check_limits(tensors.input, options)

    def validate(
        self, tensors: AggregateTensors, options: AggregateOptions, sizes: bool = True
    ) -> AggregateCall:
        return validate(tensors, options, sizes)

    def tensors_of(self, call: AggregateCall) -> AggregateTensors:
        return AggregateTensors(call.input, call.offset, call.mask)

    def options_of(self, call: AggregateCall) -> AggregateOptions:
        return AggregateOptions(
            kernel_size=call.window.kernel,
            stride=call.window.stride,
            padding=call.window.padding,
            dilation=call.window.dilation,
            groups=call.groups,
            offset_scale=call.offset_scale,
            remove_center=call.remove_center,
        )

    def reference(self, call: AggregateCall) -> Tensor:
        return reference(call)

    def decomposition(self, call: AggregateCall) -> Tensor:
        return decomposition(call)

    def flops(self, call: AggregateCall) -> int:
        """As torch counts those of a depthwise ``conv2d``."""
        return 2 * math.prod(call.output_shape) * call.taps

    def kernel_size(self, call: AggregateCall) -> Sizes:
        return call.window.kernel

    def image_size(self, call: AggregateCall) -> Sizes:
        return call.image_size

    def sample(self, **options: Any) -> AggregateCall:
        return samples.random_aggregate(**options)

    def extent(self, call: AggregateCall) -> float:
        """A product with the scale is rounded, unless the scale is a whole power of two."""
        scale = abs(call.offset_scale)
        if whole_scale(call) and math.log2(scale).is_integer():
            return 0
        offset = call.offset.detach().cpu().float().abs().nan_to_num()
        longest_offset = float(offset.max()) if offset.numel() else 0
        reach = call.window.longest_dilated_side() / 2 + longest_offset
        return min(scale * reach, max(call.image_size))

    def kinks(self, call: AggregateCall, distance: float) -> dict[str, Tensor]:
        call = in_float64(call)
        channels_first = call.offset.permute(0, 3, 1, 2)
        close = near_whole_pixels(tap_positions(call), channels_first, distance)
        return {"offset": close.permute(0, 2, 3, 1)}

    def crops(self, call: AggregateCall) -> list[Crop]:
        return window_crops(call, channel_axis=3, taps=tap_positions)


AGGREGATE = Aggregate(AggregateTensors, AggregateOptions)
