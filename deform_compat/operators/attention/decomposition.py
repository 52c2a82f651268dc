"""Attention as ordinary PyTorch, and the geometry that the portable back end shares.

The levels' sizes stay in their tensor, so nothing waits for a device and no graph fixes them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.dtypes import working_dtype
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.levels import MOST_SIDE
from deform_compat.operators.table import Cells, both, weighted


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
    weights: Tensor


def decomposition(call: AttentionCall) -> Tensor:
    geometry, table = geometry_of(call), table_of(call.value)
    found = locate(geometry, call.value, call.locations, call.weights, call.skips_nan)
    first, *rest = (
        weighted(table, rows, weight)
        for rows, weight in zip(found.corners, found.cells.corner_weights())
    )
    # The weights come last. Rare large ones would give each neighbour its own range in int8.
    samples = (first + rest[0] + rest[1] + rest[2]) * found.weights.unsqueeze(4)
    total: Tensor = samples.sum(dim=3) + geometry.poison
    return total.flatten(2).to(call.value.dtype)


def geometry_of(call: AttentionCall) -> Geometry:
    shapes = call.spatial_shapes
    height, width = shapes[:, 0], shapes[:, 1]
    area = height * width
    absurd = (shapes < 0).to(torch.int64).sum() + (shapes > MOST_SIDE).to(torch.int64).sum()
    fits = (absurd + (area.sum() - call.value.shape[1]).abs()) == 0
    table = torch.stack([height, width, area.cumsum(0) - area]) * fits.to(torch.int64)
    columns = [table[:, level : level + 1].expand(3, n) for level, n in enumerate(call.points) if n]
    table = torch.cat(columns, dim=1)
    poison = (fits.to(working_dtype(call.value.dtype)) - 1).sqrt()  # quantisers fail on a literal
    return Geometry(table[0], table[1], table[2], poison)


def table_of(value: Tensor) -> Tensor:
    """One row for each image, pixel and head. Each image ends in a pixel of zeros: the outside."""
    return functional.pad(value.to(working_dtype(value.dtype)), (0, 0, 0, 0, 0, 1)).flatten(0, 2)


def locate(
    geometry: Geometry, value: Tensor, locations: Tensor, weights: Tensor, skips_nan: bool
) -> Located:
    (images, pixels, heads, _), dtype = value.shape, working_dtype(value.dtype)
    height, width = geometry.height.to(dtype), geometry.width.to(dtype)
    given_y, given_x = locations[..., 1].to(dtype), locations[..., 0].to(dtype)
    y, x = given_y * height - 0.5, given_x * width - 0.5
    counts = both(both(y > -1, y < height), both(x > -1, x < width))  # NaN does not
    ignored = counts.logical_not()
    y, x = y.masked_fill(ignored, -2), x.masked_fill(ignored, -2)
    top, left = y.floor(), x.detach().floor()
    row, column = top.to(torch.int64), left.to(torch.int64)
    # From the integers alone, so that no rounding of the floats can take a row out of the table.
    rows_in, columns_in = _within(row, geometry.height), _within(column, geometry.width)
    pixel = geometry.start + row * geometry.width + column
    image = torch.arange(images, device=value.device).reshape(-1, 1, 1, 1) * (pixels + 1)
    head = torch.arange(heads, device=value.device).reshape(-1, 1)
    outside, from_outside = (image + pixels) * heads + head, (pixel - pixels) * heads
    corners = []
    for down, right in ((0, 0), (0, 1), (1, 0), (1, 1)):
        inside = both(rows_in[down], columns_in[right]).to(torch.int64)
        corners.append((from_outside + (geometry.width * down + right) * heads) * inside + outside)
    cells = Cells(pixel, y - top, x - left)
    if skips_nan:
        return Located(corners, cells, counts, weights.to(dtype).masked_fill(ignored, 0))
    undefined = (given_y - given_y) + (given_x - given_x)  # NaN unless both are finite
    return Located(corners, cells, counts, weights.to(dtype) + undefined.detach())


def _within(pixel: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Whether the pixel is in the level, and whether the next one is."""
    return both(pixel > -1, pixel < length), both(pixel > -2, pixel < length - 1)
