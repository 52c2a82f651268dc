"""Attention as ordinary PyTorch, in steps that the portable back end shares.

The levels' sizes stay in their tensor, so nothing waits for a device and no graph fixes them. So
the table of ``operators/gather.py`` can have no border here. It has one row of zeros instead, which
each corner that is outside its level reads.

Some steps divide or subtract where a product or a sum would be plainer. Quantisers leave division
and subtraction alone.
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

_OUTSIDE = 3  # This location is outside even a level of one pixel.
# A location's coarse part counts so many steps across its level. _OUTSIDE * _STEPS * MOST_SIDE must
# fit a 32-bit integer.
_STEPS = 128


class Geometry(NamedTuple):
    """The level of each of a query's samples. The first three fields are [samples]."""

    height: Tensor
    width: Tensor
    start: Tensor  # The level's first pixel in ``value``.
    # This single number is 0 if the levels fit ``value``. If they do not, it is NaN, and the other
    # fields are zeros, so that nothing is read out of bounds.
    poison: Tensor


class _Coordinate(NamedTuple):
    """Where the samples lie along one axis of their levels."""

    pixel: Tensor  # The one at or before the sample.
    rest: Tensor  # The distance from that pixel, from 0 to 1.
    exist: tuple[Tensor, Tensor]  # Whether that pixel is in the level, and whether the next one is.


def decomposition(call: AttentionCall) -> Tensor:
    call = with_safe_gradients(call, ("value", "locations", "weights"))
    geometry = geometry_of(call)
    table = table_of(call.value)
    samples = locate(table, call, geometry)
    output = samples.sums(table, join=lambda corners: torch.cat(corners, dim=3))
    return nan_unless_sizes_fit(output + geometry.poison, call).to(call.value.dtype)


def geometry_of(call: AttentionCall) -> Geometry:
    shapes = call.spatial_shapes
    heights = shapes[:, 0]
    widths = shapes[:, 1]
    areas = heights * widths

    negative_sides = (shapes < 0).to(torch.int64).sum()
    long_sides = (shapes > MOST_SIDE).to(torch.int64).sum()
    bad_sides = negative_sides + long_sides
    miscounted_pixels = (areas.sum() - call.value.shape[1]).abs()
    fits = (bad_sides + miscounted_pixels) == 0

    starts = areas.cumsum(0) - areas
    by_level = torch.stack([heights, widths, starts]) * fits.to(torch.int64)
    repeated = [
        by_level[:, level : level + 1].expand(3, points)
        for level, points in enumerate(call.points)
        if points > 0
    ]
    by_sample = torch.cat(repeated, dim=1)
    # The NaN is the root of -1, since quantisers fail on a graph that holds one.
    poison = (fits.to(working_dtype(call.value.dtype)) - 1).sqrt()
    return Geometry(height=by_sample[0], width=by_sample[1], start=by_sample[2], poison=poison)


def table_of(value: Tensor) -> Tensor:
    """A row of zeros, which stands for the outside, and then one for each image, pixel and head."""
    rows = value.to(working_dtype(value.dtype)).flatten(0, 2)
    return functional.pad(rows, (0, 0, 1, 0))


def locate(table: Tensor, call: AttentionCall, geometry: Geometry) -> Located:
    """The samples in the weights' layout, [N, Q, heads, samples].

    The ``valueless`` ones are outside their level, and have no slope either.
    """
    images, pixels, heads, _ = call.value.shape
    shape = call.weights.shape
    index = gather.index_dtype(table)

    # The work is done on [N, Q, heads * samples], since runtimes are slow on a short last axis.
    def for_each_head(values: Tensor) -> Tensor:
        return values.expand(heads, -1).flatten().to(index)

    height = for_each_head(geometry.height)
    width = for_each_head(geometry.width)
    locations = call.locations.flatten(2).to(table.dtype)
    weights = call.weights.flatten(2).to(table.dtype)
    location_y = locations[..., 1::2]
    location_x = locations[..., 0::2]
    y = _in_pixels(location_y, height)
    x = _in_pixels(location_x, width)

    image = torch.arange(images, device=table.device).reshape(-1, 1, 1)
    image_row = image * (pixels * heads) + 1  # Row 0 is the outside.
    head = torch.arange(heads, device=table.device).unsqueeze(1)
    level_row = image_row.to(index) + for_each_head(geometry.start * heads + head)
    step_x = heads
    step_y = width * heads
    top_left = y.pixel * step_y + x.pixel * step_x + level_row
    corners = [top_left, top_left + step_x, top_left + step_y, top_left + (step_y + step_x)]
    corners_exist = [both(along_y, along_x) for along_y in y.exist for along_x in x.exist]
    rows = [
        (corner * exists.to(index)).reshape(shape) for corner, exists in zip(corners, corners_exist)
    ]

    is_outside = both(torch.logical_or(*y.exist), torch.logical_or(*x.exist)).logical_not()
    if call.skips_nan:
        weights = weights.masked_fill(is_outside, 0)
    else:
        nan_unless_finite = (location_y - location_y) - (location_x - location_x)
        weights = weights - nan_unless_finite.detach()
    return Located(
        rows=rows,
        rests=[y.rest.reshape(shape), x.rest.reshape(shape)],
        scale=weights.reshape(shape),
        valueless=is_outside.reshape(shape),
    )


def _in_pixels(location: Tensor, length: Tensor) -> _Coordinate:
    """Splits ``location * length - 0.5`` into a pixel and a rest, with no float that large.

    That product would be too coarse in float16 or int8. So the location's coarse part is multiplied
    as an integer, and only the distance from a nearby pixel becomes a float.
    """
    float_length = length.to(location.dtype)
    pixel_size = 1 / (float_length + (length < 1).to(location.dtype))  # An empty level counts as 1.
    is_near = both(location > pixel_size * -0.5, location < pixel_size + 1)  # It is False for NaN.
    location = location.masked_fill(is_near.logical_not(), _OUTSIDE)
    nearby_pixel = (location.detach() / pixel_size).to(length.dtype)

    in_steps = location / (1 / _STEPS)
    coarse = in_steps.floor()
    # Both distances are from the nearby pixel, in units of 1 / _STEPS of a pixel.
    coarse_distance = (coarse.to(length.dtype) * length - nearby_pixel * _STEPS).to(location.dtype)
    distance = coarse_distance + (in_steps - coarse) * float_length
    from_nearby = distance / _STEPS - 0.5

    whole = from_nearby.floor()
    rest = from_nearby - whole
    pixel = whole.to(length.dtype) + nearby_pixel
    # Only integers decide this, so that no rounding of the floats can take a row out of the table.
    pixel_exists = both(pixel > -1, pixel < length)
    next_exists = both(pixel > -2, pixel < length - 1)
    return _Coordinate(pixel, rest, exist=(pixel_exists, next_exists))
