"""Runs the proof for the calls that have one outline, and says why it failed."""

from __future__ import annotations

import linecache
import math
import traceback
from types import FunctionType
from typing import NamedTuple

from deform_compat.core.torch_state import hidden_from_dynamo
from deform_compat.rebinding.arguments import Form
from deform_compat.rebinding.outline import Outline
from deform_compat.rebinding.proof import elements
from deform_compat.rebinding.proof.axes import BATCH, DEPTH, HEADS, QUERIES
from deform_compat.rebinding.proof.opaque import UnprovedError
from deform_compat.rebinding.proof.readings import points_in, readings_of, stand_ins_for
from deform_compat.rebinding.proof.sandbox import GuardedGlobals, Read, Sandbox
from deform_compat.rebinding.proof.tensors import StandIn

_MOST_OUTLINES = 256  # For one function. A model has only a few.
_RESULT_AXES = [(BATCH,), (QUERIES,), (HEADS, DEPTH)]


class Verdict(NamedTuple):
    form: Form | None  # How to read such a call, or None if it is not plain attention.
    reason: str  # Why it is not. This means nothing beside a form.
    names_read: tuple[Read, ...]
    functions_read: tuple[Read, ...]

    def holds(self) -> bool:
        """Whether the function still calls what it called in the proof."""
        try:
            for read in self.names_read + self.functions_read:
                if read.again() is not read.found:
                    return False
        except (NameError, AttributeError):  # A name has been deleted.
            return False
        return True


TOO_VARIED = Verdict(None, "its options change with every call", names_read=(), functions_read=())


class _Failure(NamedTuple):
    progress: tuple[float, ...]  # The line that each of their frames had reached, outermost first.
    reason: str


_NO_READING = _Failure(progress=(), reason="its arguments are not those of attention")
_OTHER_RESULT = _Failure(
    progress=(math.inf,),
    reason="its result is not the weighted sum of its samples, as [batch, queries, channels]",
)


class Prover:
    """Remembers one function's verdicts, for as long as they hold."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._verdicts: dict[Outline, Verdict] = {}

    def verdict_for(self, outline: Outline) -> Verdict:
        verdict = self._verdicts.get(outline)
        if verdict is None and len(self._verdicts) >= _MOST_OUTLINES:
            return TOO_VARIED
        if verdict is None or not verdict.holds():
            verdict = prove(self._function, outline)
            self._verdicts[outline] = verdict
        return verdict


@hidden_from_dynamo
def prove(function: FunctionType, outline: Outline) -> Verdict:
    """Runs the function on each reading of its arguments, until one gives plain attention."""
    sandbox = Sandbox()
    failures = []
    form = None
    for reading in readings_of(outline):
        try:
            stand_ins = stand_ins_for(outline, reading, sandbox)
            result = sandbox.copy_of(function)(**stand_ins)
        except Exception as error:
            failures.append(_failure_from(error))
            continue
        points = _points_by_level(result, points_in(outline), reading.levels)
        if points is not None:
            form = Form(reading.shapes_parameter, reading.layout, points)
            break
        failures.append(_OTHER_RESULT)
    # A wrong reading fails early, so the one that got furthest tells what the function really does.
    furthest = max(failures, key=lambda failure: failure.progress, default=_NO_READING)
    return Verdict(form, furthest.reason, tuple(sandbox.names_read), tuple(sandbox.functions_read))


def _points_by_level(result: object, points: int, levels: int) -> tuple[int, ...] | None:
    """How many points each level has in this result, or None if it is not that of attention."""
    if not isinstance(result, StandIn) or result.axes != _RESULT_AXES:
        return None
    (total,) = result.contents.flat
    if not isinstance(total, elements.Total):
        return None
    samples = sorted(total.samples)
    if [sample.point for sample in samples] != list(range(points)):
        return None  # A point is missing, or is counted twice.
    level_of_each = [sample.level for sample in samples]
    if level_of_each != sorted(level_of_each) or max(level_of_each) >= levels:
        return None  # Our operator needs the points to run through the levels in turn.
    return tuple(level_of_each.count(level) for level in range(levels))


def _failure_from(error: Exception) -> _Failure:
    """Its reason quotes the line of their code at which the proof ended."""
    reason = str(error) if isinstance(error, UnprovedError) else "it has a step of its own"
    their_lines = []
    filename = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if type(frame.f_globals) is GuardedGlobals:
            their_lines.append(line)
            filename = frame.f_code.co_filename
    if their_lines:
        line = their_lines[-1]
        text = linecache.getline(filename, line).strip()
        reason += f" (line {line}: `{text}`)" if text else f" (line {line})"
    return _Failure(tuple(their_lines), reason)
