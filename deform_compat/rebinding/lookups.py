"""Finds where a function's code reads a global and its attributes."""

from __future__ import annotations

import dis
from types import CodeType
from typing import NamedTuple


class Lookup(NamedTuple):
    """A read of a global and of its attributes."""

    step: int  # The step that loads the global.
    path: tuple[str, ...]  # Such as ("_C", "deform_conv_forward").


def lookups_in(code: CodeType) -> list[Lookup]:
    lookups: list[Lookup] = []
    is_in_a_lookup = False
    for step, instruction in enumerate(dis.get_instructions(code)):
        if instruction.opname == "LOAD_GLOBAL":
            lookups.append(Lookup(step, (instruction.argval,)))
            is_in_a_lookup = True
        elif is_in_a_lookup and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            so_far = lookups.pop()
            lookups.append(Lookup(so_far.step, (*so_far.path, instruction.argval)))
        elif instruction.opname != "EXTENDED_ARG":
            is_in_a_lookup = False
    return lookups
