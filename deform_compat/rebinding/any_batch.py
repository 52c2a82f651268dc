"""Lets a convolution's method take a batch that its ``im2col_step`` does not divide.

The step is the number of images that a real build handles at once, and changes no result. mmcv and
the copies of mmdet 1.x have these two lines, in the forward and again in the backward.

    step = min(ctx.im2col_step, input.shape[0])
    assert input.shape[0] % step == 0

In a copy of the method, that ``min`` becomes ``_dividing_step``. The two agree wherever the second
line passes, so a call that worked is unchanged, whatever else the method does with either number.
A method that has edited these lines keeps them.
"""

from __future__ import annotations

import dis
import re
from collections.abc import Iterator, Sequence
from types import FunctionType

from deform_compat.core.torch_state import is_compiling
from deform_compat.rebinding import editing
from deform_compat.rebinding.control_flow import FILLERS, ControlFlow
from deform_compat.rebinding.lookups import lookups_in

# The two lines, as ``_words_of`` spells their instructions.
_THE_TWO_LINES = re.compile(
    r"min \w+ im2col_step (?P<batch>\w+ (shape 0 \[\]|size 0 call)) call (?P<step>\w+) "
    r"(?P=batch) (?P=step) % 0 == unless AssertionError"
)
# Each release of Python has its own instructions. These begin the names that need another word.
_WORDS = {
    "BINARY_MODULO": "%",
    "BINARY_SUBSCR": "[]",
    "CALL": "call",
    "LOAD_ASSERTION_ERROR": "AssertionError",
    "POP_JUMP_FORWARD_IF_TRUE": "unless",
    "POP_JUMP_IF_TRUE": "unless",
}
_SILENT = (*FILLERS, "PRECALL", "PUSH_NULL")


def with_a_dividing_step(method: FunctionType) -> FunctionType:
    """A copy of the method, or the method itself if it lacks the two lines."""
    code = method.__code__
    if "im2col_step" not in code.co_names or "min" in method.__globals__:
        return method
    flow = ControlFlow(code)
    loads_of_min = [
        lookup.step
        for lookup in lookups_in(code)
        if lookup.path == ("min",)
        and _THE_TWO_LINES.match(" ".join(_words_of(flow.instructions[lookup.step :])))
    ]
    if not loads_of_min or not editing.has_room_for(code, new_names=1):
        return method
    name = editing.new_global_name()
    editor = editing.Editor(code, flow)
    for load in loads_of_min:
        editor.change_name(load, name)
    return editing.copy_with(method, editor.edited_code(), {name: _dividing_step})


def _dividing_step(wanted: int, batch: int) -> int:
    """The largest divisor of the batch, up to the wanted step."""
    if batch == 0:
        return 1
    step = min(wanted, batch)
    if batch % step == 0 or step < 0:
        return step
    if is_compiling():  # The batch may be a symbol, and a search would tie the graph to one size.
        return 1
    return max(divisor for divisor in range(1, step) if batch % divisor == 0)


def _words_of(instructions: Sequence[dis.Instruction]) -> Iterator[str]:
    """The names, constants and operators, in the order in which they run."""
    for instruction in instructions:
        opname = instruction.opname
        renamed = [word for start, word in _WORDS.items() if opname.startswith(start)]
        if renamed:
            yield from renamed
        elif opname in ("BINARY_OP", "LOAD_COMMON_CONSTANT"):
            yield instruction.argrepr
        elif opname.startswith(("LOAD_", "STORE_", "COMPARE_OP")):
            value = instruction.argval  # One instruction may name two variables.
            yield from map(str, value if isinstance(value, tuple) else [value])
        elif opname not in _SILENT:
            yield opname
