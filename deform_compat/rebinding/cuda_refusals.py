"""Takes the refusal of other devices out of a function's code, and leaves all else as it is.

    if not input.is_cuda:
        raise NotImplementedError

mmdet 1.x had the first of these. BasicSR, detectron2, DBNet, GLIP and many more have copies. A test
of ``is_cuda`` that chooses between two ways to compute is no refusal, and stays.

This works on bytecode, since a function may have no source, or one that was edited after it loaded.
Every edit keeps the code's length, so its jumps and line numbers stay right.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import NamedTuple

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_FILLERS = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN", "NOP")
# How their names begin. Anything else may open a loop or a block, which a jump must not leave.
_IN_A_CONDITION = (
    "LOAD_",
    "COMPARE_OP",
    "IS_OP",
    "CONTAINS_OP",
    "BINARY_",
    "POP_JUMP_",
    "CALL",
    "PRECALL",
    "PUSH_NULL",
    *_FILLERS,
)
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# From these releases on, the lowest bit of the argument is a flag, and the name's index follows.
_HAS_FLAG_SINCE = {"LOAD_GLOBAL": (3, 11), "LOAD_ATTR": (3, 12)}
_BYTES_IN_A_JUMPS_UNIT = 2 if sys.version_info >= (3, 10) else 1
_MOST_NAMES = 127  # with more, an index would not fit its instruction


class Lookup(NamedTuple):
    """A global and its attributes, such as ``("_C", "deform_conv_forward")``."""

    step: int
    path: tuple[str, ...]


class _Test(NamedTuple):
    """A branch on ``is_cuda``. Each field numbers an instruction."""

    load: int
    on_cuda: int
    off_cuda: int


class Refusals:
    """Those of one function."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._steps = list(dis.get_instructions(code))
        self._numbers = {step.offset: number for number, step in enumerate(self._steps)}
        self._tests = dict(self._find_tests())
        self._on_cuda, self._off_cuda = self._reached(True), self._reached(False)
        tests = self._tests.values()
        self._outright = [test for test in tests if self._raise_after(test.off_cuda) is not None]
        self._conditional = {
            start: test
            for test in tests
            if test not in self._outright
            for start in self._refusals_of_some_calls(test)
        }

    def __bool__(self) -> bool:
        has_room = len(self._code.co_names) + len(self.lookups_on_cuda_alone()) < _MOST_NAMES
        return has_room and bool(self._outright or self._conditional)

    def lookups_on_cuda_alone(self) -> list[Lookup]:
        only_on_cuda = self._on_cuda - self._off_cuda
        return [one for one in lookups_in(self._code) if one.step in only_on_cuda]

    def removed(self, new_globals: Mapping[Lookup, str]) -> CodeType:
        """The code without them. Each of these lookups starts from the new global."""
        data, names = bytearray(self._code.co_code), list(self._code.co_names)
        renamed = {test.load: "device" for test in self._outright}  # a device is always true
        renamed.update({lookup.step: name for lookup, name in new_globals.items()})
        for number, name in renamed.items():
            step = self._steps[number]
            if name not in names:
                names.append(name)
            shift = sys.version_info >= _HAS_FLAG_SINCE[step.opname]
            data[step.offset + 1] += (names.index(name) - names.index(step.argval)) << shift
        for start, test in self._conditional.items():
            self._write_jump(data, start, test.on_cuda)
        return self._code.replace(co_code=bytes(data), co_names=tuple(names))

    def _write_jump(self, data: bytearray, start: int, target: int) -> None:
        """Over the whole of a ``raise`` statement."""
        end = self._raise_after(start)
        assert end is not None
        first, last = self._steps[start].offset, self._steps[end].offset + 2
        distance = (self._steps[target].offset - (first + 4)) // _BYTES_IN_A_JUMPS_UNIT
        jump = [dis.opmap["EXTENDED_ARG"], distance >> 8, dis.opmap["JUMP_FORWARD"], distance & 255]
        data[first:last] = jump + [dis.opmap["NOP"], 0] * ((last - first - 4) // 2)

    def _find_tests(self) -> Iterator[tuple[int, _Test]]:
        """Each with the number of its jump."""
        for load, step in enumerate(self._steps):
            if step.opname == "LOAD_ATTR" and step.argval == "is_cuda":
                jump = load + 1
                while self._steps[jump].opname in _FILLERS:
                    jump += 1
                name = self._steps[jump].opname
                if name.startswith("POP_JUMP") and name.endswith(("IF_TRUE", "IF_FALSE")):
                    taken, passed = self._following(jump)
                    branches = (taken, passed) if name.endswith("TRUE") else (passed, taken)
                    yield jump, _Test(load, *branches)

    def _following(self, number: int) -> list[int]:
        """The instructions that may come next, with a jump's target first."""
        step = self._steps[number]
        if step.opname in _ENDS:
            return []
        if step.opcode not in _JUMPS:
            return [number + 1]
        always_jumps = step.opname.startswith("JUMP_") and "_IF_" not in step.opname
        return [self._numbers[step.argval], *([] if always_jumps else [number + 1])]

    def _reached(self, is_cuda: bool) -> set[int]:
        reached, pending = set[int](), [0]
        while pending:
            number = pending.pop()
            if number not in reached:
                reached.add(number)
                if test := self._tests.get(number):
                    pending.append(test.on_cuda if is_cuda else test.off_cuda)
                else:
                    pending += self._following(number)
        return reached

    def _raise_after(self, start: int) -> int | None:
        """The ``raise`` that this instruction leads straight to."""
        number = start
        while self._following(number) == [number + 1]:
            number += 1
        return number if self._steps[number].opname == "RAISE_VARARGS" else None

    def _refusals_of_some_calls(self, test: _Test) -> Iterator[int]:
        """detectron2 has its own way off CUDA, but first refuses the calls that it cannot serve."""
        pending = [test.off_cuda]
        while pending:
            number = pending.pop()
            if number in self._on_cuda:
                continue
            if (end := self._raise_after(number)) is not None:
                first, *_ = [one for one in self._steps[number:] if one.opname not in _FILLERS]
                if first.argval == "NotImplementedError" and end < test.on_cuda:
                    yield number
            elif self._steps[number].opname.startswith(_IN_A_CONDITION):
                pending += [later for later in self._following(number) if later > number]


def lookups_in(code: CodeType) -> list[Lookup]:
    lookups: list[Lookup] = []
    is_open = False
    for number, step in enumerate(dis.get_instructions(code)):
        if step.opname == "LOAD_GLOBAL":
            lookups.append(Lookup(number, (step.argval,)))
            is_open = True
        elif is_open and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            lookups[-1] = Lookup(lookups[-1].step, (*lookups[-1].path, step.argval))
        elif step.opname != "EXTENDED_ARG":
            is_open = False
    return lookups
