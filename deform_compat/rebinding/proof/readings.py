"""The ways in which a function may read a call, and the stand-in arguments for each way.

An outline does not say which parameter the function takes the levels' shapes from, nor how the
value is laid out. So the proof tries each possibility, which is called a reading.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from deform_compat.rebinding.arguments import (
    BY_LEVEL,
    LOCATIONS,
    PIXELS_FIRST,
    PIXELS_LAST,
    SHAPES,
    VALUE,
    WEIGHTS,
    Layout,
)
from deform_compat.rebinding.outline import Container, Outline
from deform_compat.rebinding.proof import elements, sizes
from deform_compat.rebinding.proof.axes import BATCH, DEPTH, HEADS, PIXELS, QUERIES, Axis, joined
from deform_compat.rebinding.proof.opaque import Device, Opaque, ReadOnlyList, UnprovedError
from deform_compat.rebinding.proof.sandbox import Sandbox
from deform_compat.rebinding.proof.tensors import Placement, StandIn

_MOST_POINTS = 1024  # Each point of a query is an element of the stand-ins, and takes time.
_REAL_TYPES: dict[Container, type | None] = {
    "list": list,
    "tuple": tuple,
    "tensor": torch.Tensor,
    "other": None,
}


class Reading(NamedTuple):
    shapes_parameter: str
    levels: int
    layout: Layout


def points_in(outline: Outline) -> int:
    """The points of one query and head, over all the levels."""
    return math.prod(outline.weight_axes)


def readings_of(outline: Outline) -> list[Reading]:
    *point_axes, coordinates = outline.location_axes
    points = points_in(outline)
    if coordinates != 2 or points == 0 or math.prod(point_axes) != points:
        return []
    lengths = {sequence.name: sequence.length for sequence in outline.sequences}
    readings = []
    for parameter in SHAPES:
        levels = lengths.get(parameter, 0)
        if not 0 < levels <= sizes.MOST_LEVELS:
            continue
        if VALUE not in lengths:  # The value is one tensor.
            readings.append(Reading(parameter, levels, PIXELS_FIRST))
            readings.append(Reading(parameter, levels, PIXELS_LAST))
        elif lengths[VALUE] == levels:
            readings.append(Reading(parameter, levels, BY_LEVEL))
    return readings


def stand_ins_for(outline: Outline, reading: Reading, sandbox: Sandbox) -> dict[str, object]:
    """The arguments of their function, by name."""
    real_types = {sequence.name: _REAL_TYPES[sequence.container] for sequence in outline.sequences}
    placement = Placement(Device(outline.device_type), outline.dtype)

    # Every sequence starts out unknown, and stays so unless this reading gives it a meaning.
    stand_ins: dict[str, object] = {}
    for name in (*outline.unknowns, *real_types):
        stand_ins[name] = Opaque(f"`{name}`")
    for option in outline.options:
        label = f"`{option.name}`"
        if isinstance(option.value, tuple):  # These are the points of each level.
            stand_ins[option.name] = ReadOnlyList(label, option.value, real_types[option.name])
        else:
            stand_ins[option.name] = sandbox.argument(label, option.value)

    if points_in(outline) > _MOST_POINTS:
        raise UnprovedError(f"a query has over {_MOST_POINTS} points")
    stand_ins[reading.shapes_parameter] = _shapes(reading, real_types[reading.shapes_parameter])
    stand_ins[VALUE] = _value(reading, real_types.get(VALUE), placement)
    stand_ins[LOCATIONS] = _locations(outline, placement)
    stand_ins[WEIGHTS] = _weights(outline, placement)
    return stand_ins


def _shapes(reading: Reading, real_type: type | None) -> ReadOnlyList:
    label = f"`{reading.shapes_parameter}`"
    rows = []
    for level in range(reading.levels):
        height, width = sizes.sides(level)
        row = [sizes.symbol(height), sizes.symbol(width)]
        rows.append(ReadOnlyList(label, row, real_type=None))
    return ReadOnlyList(label, rows, real_type)


def _value(reading: Reading, real_type: type | None, placement: Placement) -> Opaque:
    if reading.layout == BY_LEVEL:
        levels = range(reading.levels)
        maps = [_map(sizes.sides(level), PIXELS_LAST, placement) for level in levels]
        return ReadOnlyList(f"`{VALUE}`", maps, real_type)
    # The pixels of a single level may be viewed as an image without being split first.
    pixels = sizes.sides(0) if reading.levels == 1 else (PIXELS,)
    return _map(pixels, reading.layout, placement)


def _map(pixels: Axis, layout: Layout, placement: Placement) -> StandIn:
    if layout == PIXELS_FIRST:
        axes = [(BATCH,), pixels, (HEADS,), (DEPTH,)]
    else:
        axes = [(BATCH,), (HEADS,), (DEPTH,), pixels]
    return StandIn(axes, [elements.Pixel()], placement)


def _locations(outline: Outline, placement: Placement) -> StandIn:
    locations = [
        elements.Location(point, coordinate)
        for point in range(points_in(outline))
        for coordinate in (elements.X, elements.Y)
    ]
    return StandIn(_query_axes(outline.location_axes), locations, placement)


def _weights(outline: Outline, placement: Placement) -> StandIn:
    weights = [elements.Weight(point) for point in range(points_in(outline))]
    return StandIn(_query_axes(outline.weight_axes), weights, placement)


def _query_axes(counts: Sequence[int]) -> list[Axis]:
    counted_axes = [joined([count]) for count in counts]
    return [(BATCH,), (QUERIES,), (HEADS,), *counted_axes]
