"""Averages each bin's samples in standard operators, for a graph that must suit any boxes.

Every bin gets as many samples as the one with the most, and those past its own grid count for
nothing. Unlike bins.py, this gathers all the samples at once.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.torch_state import is_tracing
from deform_compat.extensions.roi_pooling.taps import (
    TAPS_PER_SAMPLE,
    Bins,
    Taps,
    outer,
    rows_of,
    taps_of,
)


def average(bins: Bins) -> tuple[Tensor, Tensor]:
    """The means as [bins, channels], and the number of samples in each bin's mean.

    A graph cannot refuse a box that is not finite, or that names no image. Its means are NaN.
    """
    dtype = bins.first.dtype
    has_image = bins.base > -1
    y = _taps_within_grid(bins, axis=0, has_image=has_image)
    x = _taps_within_grid(bins, axis=1, has_image=has_image)
    pixels = functional.embedding(rows_of(bins, bins.base, y, x), bins.table)
    # The sum drops an axis of 1. ONNX Runtime could not flatten it away if there were no box.
    totals = torch.bmm(outer(y.weight, x.weight)[:, None], pixels).sum(1)

    if bins.rule.skips_outside:
        taps_inside = y.is_inside.to(dtype).sum(1) * x.is_inside.to(dtype).sum(1)
        counts = taps_inside / TAPS_PER_SAMPLE
    else:
        counts = (bins.grid[:, 0] * bins.grid[:, 1]).to(dtype)
    # The NaN is the root of -1, since quantisers fail on a graph that holds one.
    nan_without_image = (has_image.to(dtype) - 1).sqrt()
    nan_unless_finite = (bins.step - bins.step).sum(1)
    divisors = counts.clamp(min=1) + (nan_without_image + nan_unless_finite)
    return totals / divisors[:, None], counts


def _taps_within_grid(bins: Bins, axis: int, has_image: Tensor) -> Taps:
    grid = bins.grid[:, axis]
    samples = _sample_numbers(grid, bins.side)
    taps = taps_of(bins, axis, bins.first, bins.step, samples)
    is_used = torch.logical_and(torch.cat([samples, samples]) < grid[:, None], has_image[:, None])
    return Taps(
        pixel=taps.pixel,
        weight=taps.weight.masked_fill(is_used.logical_not(), 0),
        slope=taps.slope,
        is_inside=torch.logical_and(taps.is_inside, is_used),
    )


def _sample_numbers(grid: Tensor, side: int | None) -> Tensor:
    """From 0 up to the longest of these sides. Without ``side``, the graph has to find that."""
    if side is not None:
        return torch.arange(side, device=grid.device)
    # Two is the least, since there may be no box, and torch.export treats a size of 1 apart.
    longest = torch.cat([grid, grid.new_full((1,), 2)]).max()
    if is_tracing():  # That tracer would take a Python number for a constant.
        return torch.arange(longest, device=grid.device)  # type: ignore[call-overload, no-any-return]
    count = longest.item()
    torch._check(count >= 2)
    return torch.arange(count, device=grid.device)
