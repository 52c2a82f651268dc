"""Whether ``strict`` and ``report`` still hold when the process ends, which is when they act.

A demand that the program made outlives its ``patched()`` block and ``unpatch()``, or it could never
act. A demand from outside (the variable, ``run`` or ``enable``) gives way to the program.
"""

from collections.abc import Collection

from deform_compat.settings import state
from deform_compat.settings.state import Settings

_FLAGS_THAT_ACT_AT_EXIT = ("strict", "report")

_by_program: set[str] = set()
_from_outside: set[str] = set()


def note(settings: Settings, given: Collection[str]) -> None:
    """``given`` names the settings that the program passed. The rest came from outside."""
    for flag in _FLAGS_THAT_ACT_AT_EXIT:
        if not getattr(settings, flag):
            continue
        if flag in given:
            _by_program.add(flag)
        else:
            _from_outside.add(flag)


def withdraw(flags: frozenset[str]) -> None:
    """For a later ``patch()`` that switches off what an earlier one asked for."""
    _by_program.difference_update(flags)


def forget_the_outside() -> None:
    """For pytest's option, which takes the variable's place."""
    _from_outside.clear()


def holds(flag: str) -> bool:
    """Whether "strict" or "report" is to act."""
    if flag in _by_program:
        return True
    whole_process = state.scopes[0]
    return flag in _from_outside and flag not in whole_process.switched_off
