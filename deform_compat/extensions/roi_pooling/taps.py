"""Finds the pixels around each bin's samples, and their weights.

Exported graphs hold these operators. Runtimes disagree on what clamp does with NaN, so comparisons
take its place.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import Sizes

TAPS_PER_SAMPLE = 4


class EdgeRule(NamedTuple):
    """What upstream's two kernels do differently."""

    margin: float  # A sample this close to its map moves onto it. One further out reads zero.
    skips_outside: bool  # Whether a sample that is further out is left out of the mean.
    is_flat_at_pixels: bool  # Whether a sample on a whole pixel has no slope.


class Bins(NamedTuple):
    """Pairs are (y, x)."""

    table: Tensor  # [pixels of all maps + 1, channels]. The last row is zero.
    first: Tensor  # [bins, 2], the place of the first sample
    step: Tensor  # [bins, 2], the distance between samples
    grid: Tensor  # [bins, 2], the number of samples
    base: Tensor  # [bins], the row of the table at which the bin's map begins
    map_size: Sizes
    side: int | None  # Each side of every grid, or None if the boxes decide.
    rule: EdgeRule


class Taps(NamedTuple):
    """Along one axis, the pixels on either side of each sample. Each is [bins, 2 * samples]."""

    pixel: Tensor
    weight: Tensor
    slope: Tensor  # The weight's derivative by the sample's place.
    is_inside: Tensor


def taps_of(bins: Bins, axis: int, first: Tensor, step: Tensor, samples: Tensor) -> Taps:
    """For the samples with these numbers, in some bins. ``first`` and ``step`` are those bins'."""
    place = first[:, axis, None] + samples.to(step.dtype) * step[:, axis, None]
    last = torch.zeros_like(first[:, axis, None]) + (bins.map_size[axis] - 1)
    # A NaN fails both comparisons. So it counts as inside, and makes its bin NaN.
    is_outside = torch.logical_or(place < -bins.rule.margin, place > last + bins.rule.margin)
    is_before = place < 0
    moved = torch.where(place > last, last, place).masked_fill(is_before, 0)
    low = moved.detach().masked_fill((moved > -1).logical_not(), 0).floor()
    fraction = moved - low
    has_next = fraction > 0 if bins.rule.is_flat_at_pixels else low < last
    to_next = has_next.to(low.dtype)
    slope = to_next.masked_fill((place >= 0).logical_not(), 0)  # A moved sample has none.
    is_inside = is_outside.logical_not()
    return Taps(
        pixel=torch.cat([low, low + to_next], dim=1).long(),
        weight=torch.cat([1 - fraction, fraction], dim=1),
        slope=torch.cat([-slope, slope], dim=1),
        is_inside=torch.cat([is_inside, is_inside], dim=1),
    )


def rows_of(bins: Bins, base: Tensor, y: Taps, x: Taps) -> Tensor:
    """The row of the table that each tap reads, as [bins, taps]. ``base`` is those bins'."""
    _, width = bins.map_size
    line_starts = base[:, None] + y.pixel * width
    rows = line_starts[:, :, None] + x.pixel[:, None]
    is_inside = torch.logical_and(y.is_inside[:, :, None], x.is_inside[:, None])
    outside = torch.zeros_like(base)[:, None, None] + row_of_zeros(bins)
    return _by_tap(torch.where(is_inside, rows, outside))


def row_of_zeros(bins: Bins) -> int:
    return bins.table.shape[0] - 1


def outer(y: Tensor, x: Tensor) -> Tensor:
    """For each bin, the product of each value along y with each along x, as [bins, taps]."""
    return _by_tap(y[:, :, None] * x[:, None])


def _by_tap(values: Tensor) -> Tensor:
    """With ``flatten``, ONNX Runtime would infer the taps, which it cannot if there is no box."""
    return values.reshape(-1, values.shape[1] * values.shape[2])
