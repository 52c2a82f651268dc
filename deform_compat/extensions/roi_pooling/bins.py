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

_TILE = 2**21  # elements of the pixels that are gathered at once
_TILE_SIDE = 16  # samples of one bin


class Bins(NamedTuple):
    """Pairs are (y, x). A sample within ``margin`` of its map moves onto it; the rest are zero."""

    table: Tensor  # [pixels of all maps + 1, channels]; the last row is zero
    first: Tensor  # [bins, 2], the place of the first sample
    step: Tensor  # [bins, 2], between samples
    grid: Tensor  # [bins, 2], the number of samples
    base: Tensor  # [bins], the row at which the bin's map begins
    size: Sizes  # of a map
    margin: float
    skips_outside: bool  # DCNv2's rule: those are left out of the mean, and a pixel has no slope


class _Taps(NamedTuple):
    """Along one axis, as [bins, 2 * samples]: the pixels on either side of each sample."""

    pixel: Tensor
    weight: Tensor
    slope: Tensor
    inside: Tensor


def average(bins: Bins) -> tuple[Tensor, Tensor]:
    """[bins, channels], and the number of samples in each bin's mean."""
    found: tuple[Tensor, Tensor] = _Average.apply(bins, bins.table, bins.first)
    return found


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bins: Bins, table: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(table, first)
        _, _, *ctx.rest = bins
        total, count = table.new_zeros(len(first), table.shape[1]), _counts(bins)
        with autocast_off():
            for chosen, rows, y, x in _tiles(bins):
                weights = _outer(y.weight, x.weight)[:, None]
                total[chosen] += torch.bmm(weights, _gather(table, rows))[:, 0]
        ctx.mark_non_differentiable(count)
        return total.div_(count.clamp(min=1)[:, None]), count

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        *_ignored, of_places = ctx.needs_input_grad
        return None, *gradients(Bins(*ctx.saved_tensors, *ctx.rest), grad, of_places)


def gradients(bins: Bins, grad: Tensor, of_places: bool) -> tuple[Tensor, Tensor]:
    """Of ``table`` and ``first``."""
    grad = grad / _counts(bins).clamp(min=1)[:, None]
    of_table, of_first = torch.zeros_like(bins.table), torch.zeros_like(bins.first)
    with autocast_off():
        for chosen, rows, y, x in _tiles(bins):
            part = grad[chosen]
            shares = _outer(y.weight, x.weight)[:, :, None] * part[:, None]
            of_table.index_add_(0, rows.flatten(), shares.flatten(0, 1))
            if of_places:
                slopes = torch.stack([_outer(y.slope, x.weight), _outer(y.weight, x.slope)], dim=1)
                products = torch.bmm(_gather(bins.table, rows), part[:, :, None])
                of_first[chosen] += torch.bmm(slopes, products)[:, :, 0]
    return of_table, of_first


def _counts(bins: Bins) -> Tensor:
    if not bins.skips_outside:
        return (bins.grid[:, 0] * bins.grid[:, 1]).to(bins.first.dtype)
    count = bins.first.new_zeros(len(bins.first))
    for chosen, rows, _, _ in _tiles(bins, depth=1):
        count[chosen] += (rows != len(bins.table) - 1).sum(dim=1) / 4
    return count


def _tiles(bins: Bins, depth: int | None = None) -> Iterator[tuple[Tensor, Tensor, _Taps, _Taps]]:
    """Some bins that have the same grid, the table's rows for their taps, and each axis's taps."""
    depth = max(depth or bins.table.shape[1], 16)  # indices and weights take room too
    grids = bins.grid.cpu()
    keys = grids[:, 0] * 2**31 + grids[:, 1]
    for key in keys.unique().tolist():
        alike, counts = (keys == key).nonzero()[:, 0].to(bins.base.device), divmod(key, 2**31)
        for corner in product(*[range(0, count, _TILE_SIDE) for count in counts]):
            spans = [range(at, min(at + _TILE_SIDE, n)) for at, n in zip(corner, counts)]
            for chosen in alike.split(max(_TILE // (4 * len(spans[0]) * len(spans[1]) * depth), 1)):
                y, x = (_taps(bins, chosen, axis, spans[axis]) for axis in range(2))
                rows = (bins.base[chosen, None] + y.pixel * bins.size[1])[:, :, None]
                rows = (rows + x.pixel[:, None]).flatten(1)
                yield chosen, rows.where(_outer(y.inside, x.inside), len(bins.table) - 1), y, x


def _taps(bins: Bins, chosen: Tensor, axis: int, span: range) -> _Taps:
    last, steps = bins.size[axis] - 1, torch.arange(span.start, span.stop, device=chosen.device)
    place = bins.first[chosen, axis, None] + steps * bins.step[chosen, axis, None]
    inside = ~((place < -bins.margin) | (place > last + bins.margin))  # NaN is, and gives NaN
    moved = place.clamp(0, last)
    low = moved.nan_to_num().floor()
    high = moved.nan_to_num().ceil() if bins.skips_outside else (low + 1).clamp(max=last)
    fraction, slope = moved - low, (high - low) * (place >= 0)
    pairs = (low.long(), high.long()), (1 - fraction, fraction), (-slope, slope), (inside, inside)
    return _Taps(*[torch.cat(pair, dim=1) for pair in pairs])


def _outer(y: Tensor, x: Tensor) -> Tensor:
    return (y[:, :, None] * x[:, None]).flatten(1)


def _gather(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.flatten()).view(*rows.shape, table.shape[1])
