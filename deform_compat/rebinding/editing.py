"""Makes an edited copy of a method. The method itself stays as it is.

A copy may read new globals, which lie in the method's module until that copy is freed. A *step* is
the index of an instruction.
"""

from __future__ import annotations

import dis
import itertools
import sys
import weakref
from collections.abc import Mapping
from types import CodeType, FunctionType

from deform_compat.process import modules
from deform_compat.rebinding.control_flow import ControlFlow

# From these releases on, the lowest bit of the argument is a flag, and the name's index follows.
_HAS_FLAG_SINCE = {"LOAD_GLOBAL": (3, 11), "LOAD_ATTR": (3, 12)}
_MOST_NAMES = 127  # With more, an index and its flag would not fit in one byte.
_INSTRUCTION_BYTES = 2  # An opcode, and then its argument.
_JUMP_UNIT_BYTES = 2 if sys.version_info >= (3, 10) else 1

_global_numbers = itertools.count()


def has_room_for(code: CodeType, new_names: int) -> bool:
    return len(code.co_names) + new_names <= _MOST_NAMES


def new_global_name() -> str:
    return f"_deform_compat_global_{next(_global_numbers)}"


def copy_with(
    method: FunctionType, code: CodeType, new_globals: Mapping[str, object]
) -> FunctionType:
    copy = modules.copy_of(method, method.__closure__)
    copy.__code__ = code
    method.__globals__.update(new_globals)
    # The undo would be too soon, since a graph may still run the copy after that.
    weakref.finalize(copy, _remove_globals, method, list(new_globals))
    return copy


def _remove_globals(method: FunctionType, names: list[str]) -> None:
    """The finalizer holds the method, which may be a copy with globals that are still needed."""
    for name in names:
        method.__globals__.pop(name, None)


class Editor:
    """Edits a copy of a function's bytecode, and moves no instruction."""

    def __init__(self, code: CodeType, flow: ControlFlow) -> None:
        self._code = code
        self._instructions = flow.instructions
        self._bytes = bytearray(code.co_code)
        self._names = list(code.co_names)

    def change_name(self, step: int, name: str) -> None:
        """Makes an instruction load another global or attribute."""
        instruction = self._instructions[step]
        if name not in self._names:
            self._names.append(name)
        change = self._names.index(name) - self._names.index(instruction.argval)
        if sys.version_info >= _HAS_FLAG_SINCE[instruction.opname]:
            change *= 2
        argument_offset = instruction.offset + 1
        self._bytes[argument_offset] += change

    def overwrite_with_jump(self, first: int, last: int, target: int) -> None:
        """The steps from ``first`` to ``last`` become a forward jump, and then ``NOP``s."""
        start = self._instructions[first].offset
        stop = self._instructions[last].offset + _INSTRUCTION_BYTES
        after_jump = start + 2 * _INSTRUCTION_BYTES  # A jump counts from its own end.
        distance = (self._instructions[target].offset - after_jump) // _JUMP_UNIT_BYTES
        high_byte, low_byte = divmod(distance, 256)
        jump = [dis.opmap["EXTENDED_ARG"], high_byte, dis.opmap["JUMP_FORWARD"], low_byte]
        padding = [dis.opmap["NOP"], 0] * ((stop - after_jump) // _INSTRUCTION_BYTES)
        self._bytes[start:stop] = jump + padding

    def edited_code(self) -> CodeType:
        return self._code.replace(co_code=bytes(self._bytes), co_names=tuple(self._names))
