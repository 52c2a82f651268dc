"""``deform_attention``: multi-scale deformable attention."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from deform_compat.operators import crops
from deform_compat.operators.attention import levels, samples
from deform_compat.operators.attention.call import (
    AttentionCall,
    AttentionOptions,
    AttentionTensors,
    check_limits,
    validate,
)
from deform_compat.operators.attention.decomposition import decomposition
from deform_compat.operators.attention.normalize import normalize
from deform_compat.operators.attention.reference import level_positions, reference
from deform_compat.operators.base import Crop, Operator, Role, whole
from deform_compat.operators.calls import in_float64

_PIXEL_AXES = {0: "batch", 1: "pixels"}
_QUERY_AXES = {0: "batch", 1: "queries"}
_MOST_QUERIES_IN_A_CROP = 32


class Attention(Operator[AttentionTensors, AttentionOptions, AttentionCall]):
    name = "deform_attention"
    short_name = "attention"
    roles: ClassVar = {
        "value": Role.DATA,
        "spatial_shapes": Role.INDEX,
        "locations": Role.COORDINATE,
        "weights": Role.COORDINATE,
    }
    option_schema: ClassVar = {"points": "int[]", "skips_nan": "bool"}
    factors = ({"value", "locations"}, {"weights"})
    free_axes: ClassVar = {"value": _PIXEL_AXES, "locations": _QUERY_AXES, "weights": _QUERY_AXES}
    axes_before_channels: ClassVar = {"value": 1, "locations": 1, "weights": 1}
    cases = samples.CASES
    typical = samples.CASES["8 heads of 32"]

    def bind(self, named: Mapping[str, Any]) -> tuple[AttentionTensors, AttentionOptions]:
        shapes = levels.as_tensor(named["spatial_shapes"], named["value"])
        return super().bind({"skips_nan": False, **named, "spatial_shapes": shapes})

    def recognises(self, named: Mapping[str, object]) -> bool:
        """A convolution has its offset in the place of ``spatial_shapes``."""
        shapes = named["spatial_shapes"]
        if isinstance(shapes, Tensor):
            return shapes.dim() == 2 and not shapes.is_floating_point()
        return shapes is not None

    def check_limits(self, tensors: AttentionTensors, options: AttentionOptions) -> None:
        check_limits(tensors)

    def normalize(
        self, tensors: AttentionTensors, options: AttentionOptions
    ) -> tuple[AttentionTensors, AttentionOptions, None]:
        tensors, options = normalize(tensors, options)
        return tensors, options, None

    def validate(
        self, tensors: AttentionTensors, options: AttentionOptions, sizes: bool = True
    ) -> AttentionCall:
        return validate(tensors, options, sizes)

    def tensors_of(self, call: AttentionCall) -> AttentionTensors:
        return AttentionTensors(call.value, call.spatial_shapes, call.locations, call.weights)

    def options_of(self, call: AttentionCall) -> AttentionOptions:
        return AttentionOptions(call.points, call.skips_nan)

    def reference(self, call: AttentionCall) -> Tensor:
        return reference(call)

    def decomposition(self, call: AttentionCall) -> Tensor:
        return decomposition(call)

    def flops(self, call: AttentionCall) -> int:
        return 2 * math.prod(call.output_shape) * sum(call.points)

    def sample(self, **options: Any) -> AttentionCall:
        return samples.random_attention(**options)

    def extent(self, call: AttentionCall) -> int:
        return int(call.spatial_shapes.cpu().max())

    def kinks(self, call: AttentionCall, distance: float) -> dict[str, Tensor]:
        by_level = level_positions(in_float64(call))
        parts = [torch.stack([level.x, level.y], dim=4) for level in by_level]
        positions = torch.cat(parts, dim=3).transpose(1, 2).detach()
        gap = (positions - positions.round()).abs()
        close = gap < distance
        if call.locations.dtype != torch.float64:
            # The reference multiplied such a location exactly, so a gap of zero is no rounding.
            close &= gap > 0
        # At the edge of a level, one axis decides the other's gradient too.
        return {"locations": close.any(dim=4, keepdim=True).expand_as(close)}

    def crops(self, call: AttentionCall) -> list[Crop]:
        """A small call whole. Of a large one: the first, some middle and the last queries."""
        images, queries, _ = call.output_shape
        if math.prod(call.output_shape) * sum(call.points) <= crops.WHOLE_CALL_BUDGET:
            return whole(call)
        count = min(max(queries // 3, 1), _MOST_QUERIES_IN_A_CROP)
        last_image = images - 1
        last_start = queries - count
        starts = {(0, 0), (last_image // 2, last_start // 2), (last_image, last_start)}
        found = []
        for image, first_query in sorted(starts):
            one_image = slice(image, image + 1)
            block = (one_image, slice(first_query, first_query + count))
            found.append(
                crops.crop_of(
                    call, value=(one_image,), output=block, locations=block, weights=block
                )
            )
        return found


ATTENTION = Attention(AttentionTensors, AttentionOptions)
