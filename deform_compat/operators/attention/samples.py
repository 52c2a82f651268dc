"""Random attention calls, and the layers that are checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import Sizes
from deform_compat.operators.attention.call import (
    AttentionCall,
    AttentionOptions,
    AttentionTensors,
    validate,
)
from deform_compat.operators.base import SampleOptions
from deform_compat.operators.calls import converted
from deform_compat.operators.draw import Draw

CASES: dict[str, SampleOptions] = {
    "three levels": {},
    "one level": {"levels": [(6, 7)], "points": 2},
    "points that differ by level": {"points": (3, 6, 3)},
    "a level of one pixel": {"levels": [(4, 5), (1, 1)]},
    "wide image": {"batch": 1, "levels": [(2, 250), (1, 125)]},
    "whole-number offsets": {"levels": [(8, 16), (4, 8)], "queries": None, "whole": True},
    "13 channels per head": {"heads": 3, "depth": 13},
    "8 heads of 32": {"heads": 8, "depth": 32, "levels": [(8, 9), (4, 5), (2, 3), (1, 2)]},
    # Over 65,536 values in a row, and over 65,536 rows in portable's table.
    "realistic width": {"batch": 1, "heads": 8, "depth": 32, "levels": [(26, 260), (13, 130)]},
}
# For back ends that are made of torch's operators, on a device that may get one of those wrong.
PROBES = ({"points": (3, 4, 2)}, {**CASES["realistic width"], "queries": 20})


def random_attention(
    *,
    batch: int = 2,
    queries: int | None = 11,
    levels: Sequence[Sizes] = ((7, 9), (4, 5), (2, 3)),
    points: int | Sequence[int] = 4,
    heads: int = 2,
    depth: int = 4,
    spread: float = 3.0,
    whole: bool = False,
    dtype: torch.dtype = torch.float32,
    offset_dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> AttentionCall:
    """Samples lie within ``spread`` pixels of a query: a random point, or with None each pixel."""
    draw = Draw(seed, "cpu")
    offset_dtype = offset_dtype or dtype
    counts = [points] * len(levels) if isinstance(points, int) else list(points)
    shapes = torch.tensor(levels, device="cpu")
    if queries is None:
        centres = torch.cat([_pixel_centres(*level) for level in levels]).unsqueeze(0)
    else:
        centres = draw((batch, queries, 2), torch.float32, bound=0.5) + 0.5
    samples_shape = (batch, centres.shape[1], heads, sum(counts))
    offsets = draw((*samples_shape, 2), torch.float32, spread, whole)  # In pixels.
    # For each sample, the (width, height) of its level.
    sizes = shapes.flip(1).repeat_interleave(torch.tensor(counts, device="cpu"), dim=0)
    locations = centres[:, :, None, None] + offsets / sizes.clamp(min=1)
    pixels = int(shapes.prod(dim=1).sum())
    tensors = AttentionTensors(
        value=draw((batch, pixels, heads, depth), dtype),
        spatial_shapes=shapes,
        locations=locations.to(offset_dtype),
        weights=draw(samples_shape, offset_dtype),
    )
    call = validate(tensors, AttentionOptions(points=counts, skips_nan=False))
    return converted(call, lambda tensor: tensor.to(device))


class Heads(NamedTuple):
    """What the calls of one layer have in common."""

    heads: int
    depth: int
    points: tuple[int, ...]

    @classmethod
    def of(cls, call: AttentionCall) -> Heads:
        return cls(heads=call.value.shape[2], depth=call.value.shape[3], points=call.points)

    def sample(self, **options: Any) -> AttentionCall:
        """A tiny call of this layer, whose levels differ in size."""
        levels = [(5 - place % 3, 7 - place % 4) for place in range(len(self.points))]
        return random_attention(**{"levels": levels, **self._asdict(), **options})

    def __str__(self) -> str:
        return f"{self.heads} heads of {self.depth} channels with points {list(self.points)}"


def _pixel_centres(height: int, width: int) -> Tensor:
    """``[height * width, 2]``, as (x, y) from 0 to 1."""

    def centres(length: int) -> Tensor:
        return (torch.arange(length, dtype=torch.float32, device="cpu") + 0.5) / length

    return torch.cartesian_prod(centres(height), centres(width)).flip(1)
