"""Which instruction of a function may follow which. A *step* is an instruction's index."""

from __future__ import annotations

import dis
from types import CodeType

# These change no outcome, and stand between other instructions in some releases of Python.
FILLERS = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN", "NOP")
_EXITS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_JUMP_OPCODES = {*dis.hasjrel, *dis.hasjabs}


class ControlFlow:
    """It ignores the jumps that an exception makes to its handler."""

    def __init__(self, code: CodeType) -> None:
        self.instructions = list(dis.get_instructions(code))
        self._steps_by_offset = {
            instruction.offset: step for step, instruction in enumerate(self.instructions)
        }

    def target_of(self, jump: int) -> int:
        return self._steps_by_offset[self.instructions[jump].argval]

    def following(self, step: int) -> list[int]:
        """The steps that may come next."""
        instruction = self.instructions[step]
        if instruction.opname in _EXITS:
            return []
        if instruction.opcode not in _JUMP_OPCODES:
            return [step + 1]
        if _always_jumps(instruction):
            return [self.target_of(step)]
        return [self.target_of(step), step + 1]

    def past_fillers(self, step: int) -> int:
        """The first step, from this one on, that is not a filler."""
        while self.instructions[step].opname in FILLERS:
            step += 1
        return step

    def raise_after(self, step: int) -> int | None:
        """The step of the ``raise`` that this step leads to with no branch, if there is one."""
        while self.following(step) == [step + 1]:
            step += 1
        return step if self.instructions[step].opname == "RAISE_VARARGS" else None


def _always_jumps(jump: dis.Instruction) -> bool:
    """``dis`` tells this only by the name, and each release of Python has other names."""
    return jump.opname.startswith("JUMP_") and "_IF_" not in jump.opname
