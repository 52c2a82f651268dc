"""``deform_attention``: multi-scale deformable attention."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from deform_compat.operators import excerpts
from deform_compat.operators.attention import levels, samples, spellings
from deform_compat.operators.attention.call import AttentionCall, validate
from deform_compat.operators.attention.plain import plain_form
from deform_compat.operators.attention.reference import level_positions, reference
from deform_compat.operators.base import Contender, Excerpt, Operator, Role, in_float64, whole

_QUERIES = {0: "batch", 1: "queries"}
_EXCERPT_QUERIES = 32


class Attention(Operator[AttentionCall]):
    name, short_name = "deform_attention", "attention"
    roles: ClassVar = {
        "value": Role.DATA,
        "spatial_shapes": Role.INDEX,
        "locations": Role.COORDINATE,
        "weights": Role.COORDINATE,
    }
    options: ClassVar = {"points": "int[]", "skips_nan": "bool"}
    free_axes: ClassVar = {
        "value": {0: "batch", 1: "pixels"},
        "locations": _QUERIES,
        "weights": _QUERIES,
    }
    cases = samples.CASES
    typical = cases["8 heads of 32"]
    benchmarks: ClassVar = {"models": samples.LAYERS}

    validate = staticmethod(validate)
    reference = staticmethod(reference)
    plain_form = staticmethod(plain_form)
    sample = staticmethod(samples.random_attention)  # type: ignore[assignment]
    in_call_ranks = staticmethod(spellings.in_call_ranks)
    prepare = staticmethod(spellings.prepare)

    def options_of(self, call: AttentionCall) -> tuple[Any, ...]:
        return call.points, call.skips_nan

    def read(self, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        shapes = levels.as_tensor(named["spatial_shapes"], named["value"])
        return super().read({"skips_nan": False, **named, "spatial_shapes": shapes})

    def flops(self, call: AttentionCall, wanted: Sequence[bool] | None = None) -> int:
        """The weighted sums over each query's samples."""
        sums = 1 if wanted is None else (wanted[0] or wanted[2]) + wanted[3]
        return sums * 2 * math.prod(call.output_shape) * sum(call.points)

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

    def excerpts(self, call: AttentionCall) -> list[Excerpt]:
        """A small call whole; of a large one, the first, some middle and the last queries."""
        images, queries, _ = call.output_shape
        if math.prod(call.output_shape) * sum(call.points) <= excerpts.WHOLE_CALL_BUDGET:
            return whole(call)
        count = min(max(queries // 3, 1), _EXCERPT_QUERIES)
        corners = {((images - 1) * half // 2, (queries - count) * half // 2) for half in range(3)}
        found = []
        for image, first in sorted(corners):
            block = (slice(image, image + 1), slice(first, first + count))
            places: Any = (block[:1], ..., block, block)
            part = call.with_tensors([tensor[at] for tensor, at in zip(call.tensors, places)])
            found.append(Excerpt(part, (block, *places)))
        return found

    def benchmark_call(self, layer: samples.Layer, **options: Any) -> AttentionCall:
        sizes = {name: size for name, size in layer._asdict().items() if name != "name"}
        return self.sample(**sizes, **options)

    def yardsticks(self, call: AttentionCall) -> dict[str, Contender]:
        return {"grid_sample": samples.grid_sample_form(call)}


ATTENTION = Attention()
