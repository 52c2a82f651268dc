"""Random attention calls, and the layers that are checked and timed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import Pair
from deform_compat.operators.attention.call import AttentionCall, validate
from deform_compat.operators.attention.levels import read_levels
from deform_compat.operators.base import Contender, converted
from deform_compat.operators.draw import Draw

CASES: dict[str, dict[str, Any]] = {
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


class Layer(NamedTuple):
    name: str
    batch: int
    queries: int | None  # None in an encoder, which has one for each pixel
    levels: Sequence[Pair]
    points: int | Sequence[int] = 4
    heads: int = 8
    depth: int = 32


_DETR = ((100, 167), (50, 84), (25, 42), (13, 21))
_DINO = ((100, 134), (50, 67), (25, 34), (13, 17))
_RT_DETR = ((80, 80), (40, 40), (20, 20))
LAYERS = (
    Layer("deformable-detr-encoder", 2, None, _DETR),
    Layer("deformable-detr-decoder", 2, 300, _DETR),
    Layer("mask2former-pixel-decoder", 2, None, ((32, 32), (64, 64), (128, 128))),
    Layer("groundingdino-encoder", 1, None, _DINO),
    Layer("groundingdino-decoder", 1, 900, _DINO),
    Layer("rt-detr-decoder", 1, 300, _RT_DETR),
    Layer("rt-detr-decoder-train", 4, 500, _RT_DETR),
    Layer("d-fine-decoder", 1, 300, _RT_DETR, (3, 6, 3)),
    Layer("rf-detr-medium", 1, 300, ((36, 36),), 2, 16, 16),
    Layer("rf-detr-medium-train", 4, 3900, ((36, 36),), 2, 16, 16),
    Layer("bevformer-base-spatial", 6, 9680, ((116, 200), (58, 100), (29, 50), (15, 25)), 8),
    Layer("bevformer-base-temporal", 2, None, ((200, 200),)),
)


def random_attention(
    *,
    batch: int = 2,
    queries: int | None = 11,
    levels: Sequence[Pair] = ((7, 9), (4, 5), (2, 3)),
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
    draw, exact = Draw(seed, "cpu"), offset_dtype or dtype
    counts = [points] * len(levels) if isinstance(points, int) else list(points)
    shapes = torch.tensor(levels, device="cpu")
    if queries is None:
        centres = torch.cat([_pixel_centres(*level) for level in levels])[None]
    else:
        centres = draw((batch, queries, 2), torch.float32, 0.5) + 0.5
    shape = (batch, centres.shape[1], heads, sum(counts))
    sizes = shapes.flip(1).repeat_interleave(torch.tensor(counts, device="cpu"), dim=0).clamp(min=1)
    locations = centres[:, :, None, None] + draw((*shape, 2), torch.float32, spread, whole) / sizes
    value = draw((batch, int(shapes.prod(dim=1).sum()), heads, depth), dtype)
    call = validate((value, shapes, locations.to(exact), draw(shape, exact)), (counts, False))
    return converted(call, lambda tensor: tensor.to(device))


class Heads(NamedTuple):
    """What the calls of one layer have in common."""

    heads: int
    depth: int
    points: tuple[int, ...]

    @classmethod
    def of(cls, call: AttentionCall) -> Heads:
        return cls(call.value.shape[2], call.value.shape[3], call.points)

    def sample(self, **options: Any) -> AttentionCall:
        levels = [(5 - place % 3, 7 - place % 4) for place in range(len(self.points))]
        return random_attention(**{"levels": levels, **self._asdict(), **options})

    def __str__(self) -> str:
        return f"{self.heads} heads of {self.depth} channels with points {list(self.points)}"


def _pixel_centres(height: int, width: int) -> Tensor:
    y, x = ((torch.arange(n, dtype=torch.float32, device="cpu") + 0.5) / n for n in (height, width))
    return torch.cartesian_prod(y, x).flip(1)


def grid_sample_form(call: AttentionCall) -> Contender:
    """What models run where they have no kernel."""
    levels, (images, _, heads, depth) = (
        read_levels(call.spatial_shapes, call.value),
        call.value.shape,
    )

    def function(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        maps = value.permute(0, 2, 3, 1).split([height * width for height, width in levels], dim=3)
        grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).split(list(call.points), dim=2)
        samples = [
            functional.grid_sample(image.reshape(-1, depth, *size), grid, align_corners=False)
            for image, size, grid in zip(maps, levels, grids)
        ]
        total = (torch.cat(samples, dim=3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
        return total.view(images, heads * depth, -1).transpose(1, 2).contiguous()

    return Contender(function, (call.value, call.locations, call.weights))
