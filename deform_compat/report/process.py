"""Prints the report once, as the process ends. It imports no torch."""

from __future__ import annotations

import atexit
import functools
import os
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from deform_compat.report import findings, ledger, program, stderr, text
from deform_compat.settings import demands, state


class _FirstCall(NamedTuple):
    time: float
    label: str  # It is taken early, because the process group may be gone by the end.
    settle: Callable[[], None]


_first_call: _FirstCall | None = None
_has_printed = False


@functools.cache  # Once is enough.
def arm() -> None:
    """Has the report printed as the process ends."""
    atexit.register(_print)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_the_parent)


def _forget_the_parent() -> None:
    global _first_call, _has_printed
    _first_call = None
    _has_printed = False


def note_first_call(settle: Callable[[], None]) -> None:
    """``settle`` completes the ledger's times. It is passed in because its module imports torch."""
    from multiprocessing.util import Finalize

    global _first_call
    _first_call = _FirstCall(label=program.label(), time=perf_counter(), settle=settle)
    # The newest exit handler runs first, so this one comes before those that shut a device down.
    atexit.register(_print)
    if program.is_worker():  # A forked worker skips atexit, but runs these finalizers.
        Finalize(None, _print, exitpriority=0)


def _print() -> None:
    global _has_printed
    if _has_printed:
        return
    _has_printed = True
    if _first_call is not None and ledger.layers:
        _print_table(_first_call)
    elif demands.holds("report") and program.should_run_a_model():
        _print_that_no_call_came()


def _print_table(first_call: _FirstCall) -> None:
    first_call.settle()
    with ledger.lock:
        program_seconds = perf_counter() - first_call.time
        headline, *lines = text.table(list(ledger.layers.values()), program_seconds)
    lines += findings.lines(state.reported)
    crash = program.uncaught_error()
    if crash is not None:
        lines.append(f"The program ended early, with {type(crash).__name__}.")
        lines += findings.cures_for(crash, state.reported)
    _say(first_call.label, headline, lines)


def _print_that_no_call_came() -> None:
    crash = program.uncaught_error()
    if crash is not None:
        headline = f"the program ended early, with {type(crash).__name__}. No call had reached us."
        lines = findings.after_a_crash(state.reported, crash)
    else:
        when = "" if state.reporting else " while report was on"
        headline = f"no deformable call reached the patch{when}."
        lines = findings.advice(state.reported)
    _say(program.label(), headline, lines)


def _say(label: str, headline: str, lines: list[str]) -> None:
    speaker = f"deform_compat [{label}]" if label else "deform_compat"
    stderr.say(f"{speaker}: {headline}", lines)
