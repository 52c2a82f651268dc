"""Whether ``strict`` and ``report`` still hold when the process ends, which is when they act.

What the program asked for outlives its ``patched()`` block and ``unpatch()``, or it could never
act. What came from the variable, ``run`` or ``enable`` gives way to the program.
"""

from collections.abc import Mapping

from deform_compat.settings import state
from deform_compat.settings.state import Settings

_AT_EXIT = ("strict", "report")

_by_program: set[str] = set()
_from_outside: set[str] = set()


def note(wanted: Settings, given: Mapping[str, object]) -> None:
    """``given`` has the settings that the program passed. The rest came from outside."""
    for flag in _AT_EXIT:
        if getattr(wanted, flag):
            (_by_program if flag in given else _from_outside).add(flag)


def withdraw(flags: frozenset[str]) -> None:
    """For a later ``patch()`` that switches off what an earlier one asked for."""
    _by_program.difference_update(flags)


def forget_the_outside() -> None:
    _from_outside.clear()


def holds(flag: str) -> bool:
    process = state.scopes[0]
    return flag in _by_program or (flag in _from_outside and flag not in process.switched_off)
