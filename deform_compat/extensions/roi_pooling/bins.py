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
from deform_compat.extensions.roi_pooling.taps import (
    TAPS_PER_SAMPLE,
    Bins,
    Taps,
    outer,
    row_of_zeros,
    rows_of,
    taps_of,
)

_TILE = 2**21  # The most elements of pixels that are gathered at once.
_TILE_SIDE = 16  # The most samples that a tile takes along each side of a bin.
_LEAST_DEPTH = 16  # A tap counts as this many channels at least, for its index and its weight.
_KEY_BASE = 2**31  # It is above any number of samples, so a grid's two sides fit in one integer.


class BinGradients(NamedTuple):
    table: Tensor
    first: Tensor


class _Tile(NamedTuple):
    """Some samples of some bins that have the same grid."""

    chosen: Tensor  # [bins], their numbers
    rows: Tensor  # [bins, taps], the row of the table that each tap reads
    y: Taps
    x: Taps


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
                weights = outer(tile.y.weight, tile.x.weight)[:, None]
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
            shares = outer(y.weight, x.weight)[:, :, None] * grad[:, None]
            grad_table.index_add_(0, rows.flatten(), shares.flatten(0, 1))
            if wants_first:
                slopes = torch.stack([outer(y.slope, x.weight), outer(y.weight, x.slope)], dim=1)
                grad_weights = torch.bmm(_gather(bins.table, rows), grad[:, :, None])
                grad_first[chosen] += torch.bmm(slopes, grad_weights)[:, :, 0]
    return BinGradients(grad_table, grad_first)


def _counts(bins: Bins) -> Tensor:
    """The number of samples in each bin's mean."""
    if not bins.rule.skips_outside:
        return (bins.grid[:, 0] * bins.grid[:, 1]).to(bins.first.dtype)
    counts = bins.first.new_zeros(len(bins.first))
    for tile in _tiles(bins, depth=1):
        taps_inside = (tile.rows != row_of_zeros(bins)).sum(dim=1)
        counts[tile.chosen] += taps_inside / TAPS_PER_SAMPLE
    return counts


def _tiles(bins: Bins, depth: int) -> Iterator[_Tile]:
    """Covers every sample of every bin once. The caller gathers ``depth`` channels for each tap."""
    for alike, (height, width) in _by_grid(bins):
        for y_samples, x_samples in product(_spans(height), _spans(width)):
            taps = TAPS_PER_SAMPLE * len(y_samples) * len(x_samples)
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
    first = bins.first[chosen]
    step = bins.step[chosen]
    y, x = [
        taps_of(bins, axis, first, step, torch.arange(span.start, span.stop, device=first.device))
        for axis, span in enumerate((y_samples, x_samples))
    ]
    return _Tile(chosen, rows_of(bins, bins.base[chosen], y, x), y, x)


def _gather(table: Tensor, rows: Tensor) -> Tensor:
    """The pixels that the taps read, as [bins, taps, channels]."""
    return table.index_select(0, rows.flatten()).view(*rows.shape, table.shape[1])
