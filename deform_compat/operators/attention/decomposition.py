"""Attention as ordinary PyTorch, in steps that the portable back end shares.

The levels' sizes stay in their tensor, so nothing waits for a device and no graph fixes them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.dtypes import working_dtype
from deform_compat.operators import gather
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.levels import MOST_SIDE
from deform_compat.operators.gather import Located, both
from deform_compat.operators.misfit import nan_unless_sizes_fit
from deform_compat.operators.safe_gradients import with_safe_gradients

_STEPS = 128  # three times as many, times the longest side, still fit 32 bits


class Geometry(NamedTuple):
    """Of each of a query's samples' level, as [samples]."""

    height: Tensor
    width: Tensor
    start: Tensor
    poison: Tensor  # one value: NaN if the levels do not fit, and then they have no rows; else 0


def decomposition(call: AttentionCall) -> Tensor:
    call = with_safe_gradients(call, ("value", "locations", "weights"))
    geometry, table = geometry_of(call), table_of(call.value)
    total = locate(table, call, geometry).sums(table, lambda corners: torch.cat(corners, dim=3))
    return nan_unless_sizes_fit(total + geometry.poison, call).to(call.value.dtype)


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
    """One row for each image, pixel and head, after a row of zeros: the outside."""
    return functional.pad(value.to(working_dtype(value.dtype)).flatten(0, 2), (0, 0, 1, 0))


def locate(table: Tensor, call: AttentionCall, geometry: Geometry) -> Located:
    """In the weights' layout. The ``valueless`` are off their level, and have no slope either."""
    (images, pixels, heads, _), shape = call.value.shape, call.weights.shape
    index = gather.index_dtype(table)

    def flat(values: Tensor) -> Tensor:
        return values.expand(heads, -1).flatten().to(index)

    height, width = flat(geometry.height), flat(geometry.width)
    pairs, weights = (t.flatten(2).to(table.dtype) for t in (call.locations, call.weights))
    given_y, given_x = pairs[..., 1::2], pairs[..., 0::2]
    row, down, rows_in = _split(given_y, height)
    column, right, columns_in = _split(given_x, width)
    image = torch.arange(images, device=table.device).reshape(-1, 1, 1) * (pixels * heads) + 1
    head = torch.arange(heads, device=table.device).unsqueeze(1)
    first, line = image.to(index) + flat(geometry.start * heads + head), width * heads
    top_left = row * line + column * heads + first
    steps = top_left, top_left + heads, top_left + line, top_left + (line + heads)
    inside = [both(one, other) for one in rows_in for other in columns_in]
    corners = [(rows * there.to(index)).reshape(shape) for rows, there in zip(steps, inside)]
    outside = both(torch.logical_or(*rows_in), torch.logical_or(*columns_in)).logical_not()
    if call.skips_nan:
        weights = weights.masked_fill(outside, 0)
    else:  # NaN unless both are finite
        weights = weights - ((given_y - given_y) - (given_x - given_x)).detach()
    rests = [down.reshape(shape), right.reshape(shape)]
    return Located(corners, rests, weights.reshape(shape), outside.reshape(shape))


def _split(location: Tensor, length: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    """The pixel at or before it, the distance from there, and whether that and the next exist.

    ``location * length`` would be too coarse in float16 or int8. So the location's first bits are
    multiplied as an integer, less a pixel nearby. Quantisers leave division and subtraction alone.
    """
    size = length.to(location.dtype)
    pixel_size = 1 / (size + (length < 1).to(size.dtype))
    near = both(location > pixel_size * -0.5, location < pixel_size + 1)  # NaN is not
    location = location.masked_fill(near.logical_not(), 3)  # outside even a level of one pixel
    nearby = (location.detach() / pixel_size).to(length.dtype)
    scaled = location / (1 / _STEPS)
    whole = scaled.floor()
    gap = (whole.to(length.dtype) * length - nearby * _STEPS).to(size.dtype)
    moved = (gap + (scaled - whole) * size) / _STEPS - 0.5
    pixel = moved.floor()
    rest, pixel = moved - pixel, pixel.to(length.dtype) + nearby
    # From the integers alone, so that no rounding of the floats can take a row out of the table.
    return pixel, rest, (both(pixel > -1, pixel < length), both(pixel > -2, pixel < length - 1))
