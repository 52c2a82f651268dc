"""Attention as ordinary PyTorch, and the geometry that the portable back end shares.

The levels' sizes stay in their tensor, so nothing waits for a device and no graph fixes them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import MOST_SIDE
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.table import Cells


class Geometry(NamedTuple):
    """Of each of a query's samples' level, as [samples]."""

    height: Tensor
    width: Tensor
    start: Tensor
    poison: Tensor  # one value: NaN if the levels do not fit, and then they have no rows; else 0


class Located(NamedTuple):
    """Samples as [N, Q, heads, samples]."""

    corners: list[Tensor]  # rows of ``table_of``, in the order of Cells.corner_weights
    cells: Cells
    counts: Tensor  # whether it is near enough to its level
    weights: Tensor  # zero where it does not count


def plain_form(call: AttentionCall) -> Tensor:
    geometry, table = geometry_of(call), table_of(call.value)
    found = locate(geometry, call.value, call.locations, call.weights)
    first, *rest = (
        functional.embedding(rows, table) * weight.unsqueeze(4)
        for rows, weight in zip(found.corners, found.cells.corner_weights(found.weights))
    )
    total: Tensor = (first + rest[0] + rest[1] + rest[2]).sum(dim=3) + geometry.poison
    return total.flatten(2).to(call.value.dtype)


def geometry_of(call: AttentionCall) -> Geometry:
    shapes = call.spatial_shapes
    height, width = shapes[:, 0], shapes[:, 1]
    area = height * width
    absurd = (shapes < 0).to(torch.int64).sum() + (shapes > MOST_SIDE).to(torch.int64).sum()
    fits = (absurd + (area.sum() - call.value.shape[1]).abs()) == 0
    table = torch.stack([height, width, area.cumsum(0) - area]) * fits.to(torch.int64)
    columns = [table[:, level : level + 1].expand(3, n) for level, n in enumerate(call.points) if n]
    table, zero = torch.cat(columns, dim=1), fits.to(working_dtype(call.value.dtype)) * 0
    return Geometry(table[0], table[1], table[2], zero.masked_fill(fits.logical_not(), math.nan))


def table_of(value: Tensor) -> Tensor:
    """One row for each image, pixel and head. Each image ends in a pixel of zeros: the outside."""
    return functional.pad(value.to(working_dtype(value.dtype)), (0, 0, 0, 0, 0, 1)).flatten(0, 2)


def locate(geometry: Geometry, value: Tensor, locations: Tensor, weights: Tensor) -> Located:
    (images, pixels, heads, _), dtype = value.shape, working_dtype(value.dtype)
    height, width = geometry.height.to(dtype), geometry.width.to(dtype)
    y, x = locations[..., 1].to(dtype) * height - 0.5, locations[..., 0].to(dtype) * width - 0.5
    counts = _both(_both(y > -1, y < height), _both(x > -1, x < width))  # NaN does not
    ignored = counts.logical_not()
    y, x = y.masked_fill(ignored, -2), x.masked_fill(ignored, -2)
    top, left = y.detach().floor(), x.detach().floor()
    rows_in = _both(counts, top > -1), _both(counts, top + 1 < height)
    columns_in = left > -1, left + 1 < width
    pixel = geometry.start + top.to(torch.int64) * geometry.width + left.to(torch.int64)
    image = torch.arange(images, device=value.device).reshape(-1, 1, 1, 1) * (pixels + 1)
    head = torch.arange(heads, device=value.device).reshape(-1, 1)
    corners = []
    for down, right in ((0, 0), (0, 1), (1, 0), (1, 1)):
        inside = _both(rows_in[down], columns_in[right]).to(torch.int64)
        moved = (pixel + (geometry.width * down + right) - pixels) * inside + pixels
        corners.append((image + moved) * heads + head)
    cells = Cells(pixel, y - top, x - left)
    return Located(corners, cells, counts, weights.to(dtype).masked_fill(ignored, 0))


def _both(first: Tensor, second: Tensor) -> Tensor:
    return torch.logical_and(first, second)  # not all converters know the operator &
