"""Fails the process as it ends, after a mismatch under ``verify`` or no call under ``strict``."""

import atexit
import functools
import os
import sys

from deform_compat.report import findings, program, stderr, witnesses
from deform_compat.settings import demands, state

is_left_to_pytest = False  # Our pytest plug-in sets this, and judges strict for the whole run.


def arm(strict: bool) -> None:
    """Has the process judged as it ends."""
    _register_at_exit()
    if strict and not program.is_worker():
        witnesses.create()


@functools.cache  # Once is enough.
def _register_at_exit() -> None:
    atexit.register(_judge)


def note_reached() -> None:
    """Records that the first call has reached us."""
    state.was_reached = True
    witnesses.remove_all()
    if program.is_worker():
        from multiprocessing.util import Finalize

        # A forked worker skips atexit, but runs these finalizers, the lowest priority last.
        Finalize(None, _judge_worker, exitpriority=-100)


def was_reached() -> bool:
    """Whether a call has reached us here, or in a process that this one started."""
    return state.was_reached or witnesses.own_was_removed()


def _judge() -> None:
    must_fail = _announce_failure()
    witnesses.clean_up()
    if must_fail:
        _set_exit_status_to_1()


def _judge_worker() -> None:
    if _announce_failure():
        os._exit(1)


def _announce_failure() -> bool:
    """Prints what went wrong, if anything did. Returns whether we must fail the process."""
    if state.mismatches:
        first_mismatch = state.mismatches[0]
        headline = "deform_compat: the process fails, because a result was wrong."
        stderr.say(headline, [first_mismatch])
        return True
    if is_left_to_pytest or not demands.holds("strict"):
        return False
    if not program.should_run_a_model() or was_reached():
        return False
    crash = program.uncaught_error()
    if crash is not None:
        headline = f"strict is on, but the program ended early, with {type(crash).__name__}."
        stderr.say(f"deform_compat: {headline}", findings.after_a_crash(state.reported, crash))
        return False  # The process fails already, with a status of its own.
    headline = "deform_compat: strict is on, and no call reached us."
    stderr.say(headline, findings.advice(state.reported))
    return True


def _set_exit_status_to_1() -> None:
    """Python ignores ``sys.exit`` in an exit handler, so the status takes a lower-level call."""
    if sys.platform == "win32":
        sys.stdout.flush()
        os._exit(1)
    else:
        # os._exit would skip the other exit handlers, and lose what open files have buffered.
        # So the C library is asked to call _exit(1) after Python has finished.
        import ctypes

        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
