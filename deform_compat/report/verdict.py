"""Fails the process as it ends, after a mismatch under ``verify`` or no call under ``strict``."""

import atexit
import contextlib
import functools
import os
import sys

from deform_compat.report import findings
from deform_compat.settings import demands, state

# They import torch on the way to starting other processes, or for ends of their own.
_TOOLS = ("torch", "multiprocessing", "deform_compat", "accelerate", "deepspeed")
# A file for each strict ancestor. A process that is reached tells them by removing it.
_WITNESSES = "DEFORM_COMPAT_WITNESSES"

_FIRST_PROCESS = os.getpid()
is_left_to_pytest = False
_register_once = functools.cache(atexit.register)


@functools.cache
def _witness() -> str:
    import tempfile

    handle, path = tempfile.mkstemp(prefix="deform_compat-")
    os.close(handle)
    os.environ[_WITNESSES] = os.pathsep.join([*_witnesses(), path])
    return path


def _witnesses() -> list[str]:
    return list(filter(None, os.environ.get(_WITNESSES, "").split(os.pathsep)))


def arm(strict: bool) -> None:
    _register_once(_judge)
    if strict and not is_worker():
        _witness()


def note_reached() -> None:
    state.was_reached = True
    for path in _witnesses():
        with contextlib.suppress(OSError):
            os.remove(path)
    if is_worker():  # a forked one skips atexit
        from multiprocessing.util import Finalize

        Finalize(None, lambda: _failures() and os._exit(1), exitpriority=-100)


def was_reached() -> bool:
    """Here, or in a process that this one started."""
    return state.was_reached or not os.path.exists(_witness())


def _failures() -> bool:
    if state.mismatches:
        say("deform_compat: the process fails, because a result was wrong.", state.mismatches[0])
        return True
    if is_left_to_pytest or not demands.holds("strict"):
        return False
    if not should_run_a_model() or was_reached():
        return False
    if (crash := uncaught_error()) is not None:
        headline = f"strict is on, but the program ended early, with {type(crash).__name__}."
        say(f"deform_compat: {headline}", *findings.after_a_crash(state.reported, crash))
        return False  # it fails already, with a status of its own
    say("deform_compat: strict is on, and no call reached us.", *findings.advice(state.reported))
    return True


def _judge() -> None:
    has_failed = _failures()
    if _witness.cache_info().currsize and os.getpid() == _FIRST_PROCESS:
        with contextlib.suppress(OSError):
            os.remove(_witness())
    if has_failed and sys.platform == "win32":
        sys.stdout.flush()
        os._exit(1)
    elif has_failed:  # only after Python's own end, so that no other handler or open file is lost
        import ctypes

        library = ctypes.CDLL(None)
        library["__cxa_atexit"](library["_exit"], ctypes.c_void_p(1), None)


def say(*lines: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr is None or closed
        sys.stderr.write("\n  ".join(lines) + "\n")  # in one piece, since other ranks write too
        sys.stderr.flush()


def uncaught_error() -> "BaseException | None":
    """The exception that is ending the program. Python leaves it in ``sys``, for debuggers."""
    trace = getattr(sys, "last_traceback", None)
    # A prompt and pytest leave one there too, and go on.
    if trace is None or hasattr(sys, "ps1") or trace.tb_frame.f_back is not None:
        return None
    return sys.last_value


def is_worker() -> bool:
    module = sys.modules.get("multiprocessing")
    return os.getpid() != _FIRST_PROCESS or bool(module and module.parent_process())


def should_run_a_model() -> bool:
    """Unlike workers, torchrun, Inductor's compilers, a fork server and our own commands."""
    if "torch" not in sys.modules or is_worker():
        return False
    names = vars(sys.modules.get("__main__", object))
    home = str(getattr(names.get("main"), "__module__", ""))  # a console script imports its main
    torch_folders = tuple(path + os.sep for path in getattr(sys.modules["torch"], "__path__", ()))
    is_tool = home.partition(".")[0] in _TOOLS or names.get("__name__") == "__mp_main__"
    return not (is_tool or str(names.get("__file__")).startswith(torch_folders))
