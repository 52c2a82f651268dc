"""Averages a grid of bilinear samples in each bin, a tile of bins and samples at a time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deform_compat.core.arguments import Sizes
from deform_compat.core.private import autocast_off

_TILE = 2**21  # The most elements of pixels that are gathered at once.
_TILE_SIDE = 16  # The most samples that a tile takes along each side of a bin.
_LEAST_DEPTH = 16  # A tap counts as this many channels at least, for its index and its weight.
_KEY_BASE = 2**31  # It is above any number of samples, so a grid's two sides fit in one integer.
_TAPS_PER_SAMPLE = 4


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
    rule: EdgeRule


class BinGradients(NamedTuple):
    table: Tensor
    first: Tensor


class _Taps(NamedTuple):
    """Along one axis, the pixels on either side of each sample. Each is [bins, 2 * samples]."""

    pixel: Tensor
    weight: Tensor
    slope: Tensor  # The weight's derivative by the sample's place.
    is_inside: Tensor


class _Tile(NamedTuple):
    """Some samples of some bins that have the same grid."""

    chosen: Tensor  # [bins], their numbers
    rows: Tensor  # [bins, taps], the row of the table that each tap reads
    y: _Taps
    x: _Taps


def average(bins: Bins) -> tuple[Tensor, Tensor]:
    """The means as [bins, channels], and the number of samples in each bin's mean."""
    means, counts = _Average.apply(bins, bins.table, bins.first)
    return means, counts


class _Average(torch.autograd.Function):
    """Its backward samples again, where autograd would save every tile."""

    @staticmethod
    def forward(ctx: Any, bins: Bins, table: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """``table`` and ``first`` come again beside ``bins``, so that autograd sees them."""
        ctx.save_for_backward(table, first)
        ctx.other_fields = bins._asdict()
        # These two go through save_for_backward alone, so that autograd can check and free them.
        del ctx.other_fields["table"], ctx.other_fields["first"]
        totals = table.new_zeros(len(first), table.shape[1])
        counts = _counts(bins)
        with autocast_off():
            for tile in _tiles(bins, depth=table.shape[1]):
                weights = _outer(tile.y.weight, tile.x.weight)[:, None]
                totals[tile.chosen] += torch.bmm(weights, _gather(table, tile.rows))[:, 0]
        ctx.mark_non_differentiable(counts)
        return totals.div_(counts.clamp(min=1)[:, None]), counts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_means: Tensor, grad_counts: Tensor) -> tuple[None, Tensor, Tensor]:
        table, first = ctx.saved_tensors
        bins = Bins(table=table, first=first, **ctx.other_fields)
        found = gradients(bins, grad_means, wants_first=ctx.needs_input_grad[2])
        return None, found.table, found.first


def gradients(bins: Bins, grad_means: Tensor, wants_first: bool) -> BinGradients:
    """Without ``wants_first``, the gradient of ``first`` is left at zero."""
    grad_totals = grad_means / _counts(bins).clamp(min=1)[:, None]
    grad_table = torch.zeros_like(bins.table)
    grad_first = torch.zeros_like(bins.first)
    with autocast_off():
        for chosen, rows, y, x in _tiles(bins, depth=bins.table.shape[1]):
            grad = grad_totals[chosen]
            shares = _outer(y.weight, x.weight)[:, :, None] * grad[:, None]
            grad_table.index_add_(0, rows.flatten(), shares.flatten(0, 1))
            if wants_first:
                slopes = torch.stack([_outer(y.slope, x.weight), _outer(y.weight, x.slope)], dim=1)
                grad_weights = torch.bmm(_gather(bins.table, rows), grad[:, :, None])
                grad_first[chosen] += torch.bmm(slopes, grad_weights)[:, :, 0]
    return BinGradients(grad_table, grad_first)


def _counts(bins: Bins) -> Tensor:
    """The number of samples in each bin's mean."""
    if not bins.rule.skips_outside:
        return (bins.grid[:, 0] * bins.grid[:, 1]).to(bins.first.dtype)
    counts = bins.first.new_zeros(len(bins.first))
    for tile in _tiles(bins, depth=1):
        taps_inside = (tile.rows != _row_of_zeros(bins)).sum(dim=1)
        counts[tile.chosen] += taps_inside / _TAPS_PER_SAMPLE
    return counts


def _row_of_zeros(bins: Bins) -> int:
    return len(bins.table) - 1


def _tiles(bins: Bins, depth: int) -> Iterator[_Tile]:
    """Covers every sample of every bin once. The caller gathers ``depth`` channels for each tap."""
    for alike, (height, width) in _by_grid(bins):
        for y_samples, x_samples in product(_spans(height), _spans(width)):
            taps = _TAPS_PER_SAMPLE * len(y_samples) * len(x_samples)
            bins_per_tile = max(_TILE // (taps * max(depth, _LEAST_DEPTH)), 1)
            for chosen in alike.split(bins_per_tile):
                yield _tile(bins, chosen, y_samples, x_samples)


def _by_grid(bins: Bins) -> Iterator[tuple[Tensor, Sizes]]:
    """For each size of grid, the numbers of the bins that have it, and that size."""
    grids = bins.grid.cpu()
    keys = grids[:, 0] * _KEY_BASE + grids[:, 1]  # unique() is much slower on rows.
    for key in keys.unique().tolist():
        alike = (keys == key).nonzero()[:, 0].to(bins.base.device)
        yield alike, divmod(key, _KEY_BASE)


def _spans(samples: int) -> list[range]:
    starts = range(0, samples, _TILE_SIDE)
    return [range(start, min(start + _TILE_SIDE, samples)) for start in starts]


def _tile(bins: Bins, chosen: Tensor, y_samples: range, x_samples: range) -> _Tile:
    y = _taps(bins, chosen, axis=0, samples=y_samples)
    x = _taps(bins, chosen, axis=1, samples=x_samples)
    _, width = bins.map_size
    line_starts = bins.base[chosen, None] + y.pixel * width
    rows = (line_starts[:, :, None] + x.pixel[:, None]).flatten(1)
    is_inside = _outer(y.is_inside, x.is_inside)
    return _Tile(chosen, rows.where(is_inside, _row_of_zeros(bins)), y, x)


def _taps(bins: Bins, chosen: Tensor, axis: int, samples: range) -> _Taps:
    last = bins.map_size[axis] - 1
    steps = torch.arange(samples.start, samples.stop, device=chosen.device)
    place = bins.first[chosen, axis, None] + steps * bins.step[chosen, axis, None]
    # A NaN fails both comparisons. So it counts as inside, and makes its bin NaN.
    is_inside = ~((place < -bins.rule.margin) | (place > last + bins.rule.margin))
    moved = place.clamp(0, last)
    finite = moved.nan_to_num()
    low = finite.floor()
    high = finite.ceil() if bins.rule.is_flat_at_pixels else (low + 1).clamp(max=last)
    fraction = moved - low
    slope = (high - low) * (place >= 0)  # A sample that was moved onto the map has none.
    return _Taps(
        pixel=torch.cat([low.long(), high.long()], dim=1),
        weight=torch.cat([1 - fraction, fraction], dim=1),
        slope=torch.cat([-slope, slope], dim=1),
        is_inside=torch.cat([is_inside, is_inside], dim=1),
    )


def _outer(y: Tensor, x: Tensor) -> Tensor:
    """For each bin, the product of each value along y with each along x, as [bins, taps]."""
    return (y[:, :, None] * x[:, None]).flatten(1)


def _gather(table: Tensor, rows: Tensor) -> Tensor:
    """The pixels that the taps read, as [bins, taps, channels]."""
    return table.index_select(0, rows.flatten()).view(*rows.shape, table.shape[1])
