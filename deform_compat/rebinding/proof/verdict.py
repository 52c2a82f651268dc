"""Runs the proof for one kind of call, and says why it failed."""

from __future__ import annotations

import itertools
import linecache
import math
import traceback
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch

from deform_compat.core.torch_state import hidden_from_dynamo
from deform_compat.rebinding.arguments import (
    BY_LEVEL,
    LOCATIONS,
    PIXELS_FIRST,
    PIXELS_LAST,
    SHAPES,
    VALUE,
    WEIGHTS,
    Form,
    Outline,
)
from deform_compat.rebinding.proof import elements, sizes
from deform_compat.rebinding.proof.axes import BATCH, DEPTH, HEADS, PIXELS, QUERIES, Axis, joined
from deform_compat.rebinding.proof.opaque import Device, Opaque, ReadOnlyList, UnprovedError
from deform_compat.rebinding.proof.sandbox import Globals, Read, Sandbox
from deform_compat.rebinding.proof.tensors import Placement, StandIn

_REAL_TYPES = {"list": list, "tuple": tuple, "tensor": torch.Tensor}
_MOST_OUTLINES = 256  # of one function's calls; a model has a few
_MOST_POINTS = 1024  # of a query; each is an element of the stand-ins
_OTHER_RESULT = "its result is not the weighted sum of its samples, as [batch, queries, channels]"


class Verdict(NamedTuple):
    form: Form | None  # how to read such a call, if the function is plain attention for it
    reason: str  # why it is not
    names_read: tuple[Read, ...]
    functions_read: tuple[Read, ...]

    def holds(self) -> bool:
        """Whether the function still calls what it called in the proof."""
        try:
            for again, found in self.names_read + self.functions_read:
                if again() is not found:
                    return False
        except (NameError, AttributeError):
            return False
        return True


class _Failure(NamedTuple):
    progress: tuple[float, ...]  # the lines that their code had reached
    reason: str


TOO_VARIED = Verdict(None, "its options change with every call", (), ())


class Prover:
    """Remembers one function's verdicts, for as long as they hold."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._verdicts: dict[tuple[Any, ...], Verdict] = {}

    def verdict_for(self, outline: tuple[Any, ...]) -> Verdict:
        verdict = self._verdicts.get(outline)
        if verdict is None and len(self._verdicts) >= _MOST_OUTLINES:
            return TOO_VARIED
        if verdict is None or not verdict.holds():
            verdict = self._verdicts[outline] = prove(self._function, Outline(*outline))
        return verdict


@hidden_from_dynamo
def prove(function: FunctionType, outline: Outline) -> Verdict:
    """Tries each way to read the arguments. The reason is that of the one that got furthest."""
    sandbox, failures, form = Sandbox(), [], None
    for shapes, layout in _readings(outline):
        try:
            given = _stand_ins(outline, shapes, layout, sandbox)
            result = sandbox.copy_of(function)(**given)
        except Exception as error:
            failures.append(_failure(error))
            continue
        if points := _points_by_level(result, outline, levels=len(given[shapes])):
            form = Form(shapes, layout, points)
            break
        failures.append(_Failure((math.inf,), _OTHER_RESULT))
    nothing_tried = _Failure((), "its arguments are not those of attention")
    _, reason = max(failures, key=lambda failure: failure.progress, default=nothing_tried)
    return Verdict(form, reason, tuple(sandbox.names_read), tuple(sandbox.functions_read))


def _readings(outline: Outline) -> Iterator[tuple[str, str]]:
    """The parameter that has the levels' shapes, and the value's layout."""
    sequences = {name: length for name, _, length in outline.sequences}
    shapes = [name for name in SHAPES if 0 < sequences.get(name, 0) <= sizes.MOST_LEVELS]
    layouts = [PIXELS_FIRST, PIXELS_LAST]
    if VALUE in sequences:
        shapes = [name for name in shapes if sequences[name] == sequences[VALUE]]
        layouts = [BY_LEVEL]
    *point_axes, coordinates = outline.location_axes
    if coordinates == 2 and 0 < math.prod(point_axes) == math.prod(outline.weight_axes):
        yield from itertools.product(shapes, layouts)


def _stand_ins(outline: Outline, shapes: str, layout: str, sandbox: Sandbox) -> dict[str, Any]:
    real_types = {name: _REAL_TYPES.get(kind) for name, kind, _ in outline.sequences}
    lengths = {name: length for name, _, length in outline.sequences}
    given: dict[str, Any] = {name: Opaque(f"`{name}`") for name in (*outline.others, *lengths)}
    for name, option in outline.options:
        if isinstance(option, tuple):
            given[name] = ReadOnlyList(f"`{name}`", option, real_types[name])
        else:
            given[name] = sandbox.argument(f"`{name}`", option)

    pairs = [[sizes.symbol(side) for side in sizes.sides(k)] for k in range(lengths[shapes])]
    rows = [ReadOnlyList(f"`{shapes}`", pair, None) for pair in pairs]
    given[shapes] = ReadOnlyList(f"`{shapes}`", rows, real_types[shapes])

    placement = Placement(Device(outline.device_type), outline.dtype)
    if layout == BY_LEVEL:
        maps = [_value(sizes.sides(k), PIXELS_LAST, placement) for k in range(lengths[VALUE])]
        given[VALUE] = ReadOnlyList(f"`{VALUE}`", maps, real_types[VALUE])
    else:
        given[VALUE] = _value((PIXELS,) if len(rows) > 1 else sizes.sides(0), layout, placement)

    points = range(math.prod(outline.weight_axes))
    if len(points) > _MOST_POINTS:
        raise UnprovedError(f"a query has over {_MOST_POINTS} points")
    locations = [elements.Location(point, k) for point in points for k in (0, 1)]
    weights = [elements.Weight(point) for point in points]
    given[LOCATIONS] = StandIn(_query_axes(outline.location_axes), locations, placement)
    given[WEIGHTS] = StandIn(_query_axes(outline.weight_axes), weights, placement)
    return given


def _value(pixels: Axis, layout: str, placement: Placement) -> StandIn:
    value = StandIn([(BATCH,), pixels, (HEADS,), (DEPTH,)], [elements.Pixel()], placement)
    return value if layout == PIXELS_FIRST else value.permute(0, 2, 3, 1)


def _query_axes(counts: Sequence[int]) -> list[Axis]:
    return [(BATCH,), (QUERIES,), (HEADS,), *[joined([count]) for count in counts]]


def _points_by_level(result: object, outline: Outline, levels: int) -> tuple[int, ...] | None:
    """If the result is attention's: every point once, running through the levels in turn."""
    if not isinstance(result, StandIn) or result.axes != [(BATCH,), (QUERIES,), (HEADS, DEPTH)]:
        return None
    (total,) = result.contents.flat
    if not isinstance(total, elements.Total):
        return None
    samples = sorted(total.samples)
    has_each_once = [one.point for one in samples] == list(range(math.prod(outline.weight_axes)))
    level_of_each = [one.level for one in samples]
    if not has_each_once or level_of_each != sorted(level_of_each) or level_of_each[-1] >= levels:
        return None
    return tuple(level_of_each.count(level) for level in range(levels))


def _failure(error: Exception) -> _Failure:
    reason = str(error) if isinstance(error, UnprovedError) else "it has a step of its own"
    steps = traceback.walk_tb(error.__traceback__)
    theirs = [(frame.f_code, line) for frame, line in steps if type(frame.f_globals) is Globals]
    if theirs:
        code, line = theirs[-1]
        text = linecache.getline(code.co_filename, line).strip()
        reason += f" (line {line}: `{text}`)" if text else f" (line {line})"
    return _Failure(tuple(line for _, line in theirs), reason)
