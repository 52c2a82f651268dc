"""Finds where a function's code reads a global and its attributes."""

from __future__ import annotations

import dis
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from deform_compat.process import modules
from deform_compat.process.modules import Namespace

Path = Sequence[str]  # A global and its attributes, such as ("_C", "deform_conv_forward").


class Lookup(NamedTuple):
    """A read of a global and of its attributes."""

    step: int  # The step that loads the global.
    path: tuple[str, ...]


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


def resolved(path: Path, namespace: Namespace) -> object:
    """What the path leads to, or None. It goes through modules alone, so nothing is run."""
    found = namespace.get(path[0])
    for attribute in path[1:]:
        found = modules.globals_of(found).get(attribute)
    return found
