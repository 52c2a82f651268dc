"""``deform_attention``: multi-scale deformable attention."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from deform_compat.operators import crops
from deform_compat.operators.attention import levels, samples
from deform_compat.operators.attention.call import AttentionCall, check_limits, validate
from deform_compat.operators.attention.decomposition import decomposition
from deform_compat.operators.attention.normalize import normalize
from deform_compat.operators.attention.reference import level_positions, reference
from deform_compat.operators.base import Crop, Operator, Role, in_float64, whole

_PIXELS, _QUERIES = {0: "batch", 1: "pixels"}, {0: "batch", 1: "queries"}
_CROP_QUERIES = 32


class Attention(Operator[AttentionCall]):
    name, short_name = "deform_attention", "attention"
    roles: ClassVar = {
        "value": Role.DATA,
        "spatial_shapes": Role.INDEX,
        "locations": Role.COORDINATE,
        "weights": Role.COORDINATE,
    }
    options: ClassVar = {"points": "int[]", "skips_nan": "bool"}
    free_axes: ClassVar = {"value": _PIXELS, "locations": _QUERIES, "weights": _QUERIES}
    cases, factors = samples.CASES, ("value locations", "weights")
    typical = cases["8 heads of 32"]

    check_limits = staticmethod(check_limits)
    validate = staticmethod(validate)
    reference = staticmethod(reference)
    decomposition = staticmethod(decomposition)
    sample = staticmethod(samples.random_attention)  # type: ignore[assignment]
    normalize = staticmethod(normalize)

    def options_of(self, call: AttentionCall) -> tuple[Any, ...]:
        return call.points, call.skips_nan

    def bind(self, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        shapes = levels.as_tensor(named["spatial_shapes"], named["value"])
        return super().bind({"skips_nan": False, **named, "spatial_shapes": shapes})

    def flops(self, call: AttentionCall) -> int:
        return 2 * math.prod(call.output_shape) * sum(call.points)

    def extent(self, call: AttentionCall) -> int:
        return int(call.spatial_shapes.cpu().max())

    def kinks(self, call: AttentionCall, distance: float) -> dict[str, Tensor]:
        parts = [torch.stack([x, y], dim=4) for *_, y, x in level_positions(in_float64(call))]
        positions = torch.cat(parts, dim=3).transpose(1, 2).detach()
        gap = (positions - positions.round()).abs()
        # The reference's own product is exact, except for locations in float64.
        close = (gap < distance) & ((gap > 0) | (call.locations.dtype == torch.float64))
        # Both axes, since at the edge of a level one axis decides the other's gradient too.
        return {"locations": close.any(dim=4, keepdim=True).expand_as(close)}

    def crops(self, call: AttentionCall) -> list[Crop]:
        """A small call whole; of a large one, the first, some middle and the last queries."""
        images, queries, _ = call.output_shape
        if math.prod(call.output_shape) * sum(call.points) <= crops.WHOLE_CALL_BUDGET:
            return whole(call)
        count = min(max(queries // 3, 1), _CROP_QUERIES)
        corners = {((images - 1) * half // 2, (queries - count) * half // 2) for half in range(3)}
        found = []
        for image, first in sorted(corners):
            one = slice(image, image + 1)
            block = one, slice(first, first + count)
            places = dict.fromkeys(("output", "locations", "weights"), block)
            found.append(crops.crop_of(call, value=one, **places))
        return found


ATTENTION = Attention()
