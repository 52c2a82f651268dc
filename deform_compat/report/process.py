"""Prints the report once, as the process ends. It imports no torch."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from deform_compat.report import findings, ledger, text
from deform_compat.settings import state

# They import torch on the way to starting other processes, or for ends of their own.
_TOOLS = ("torch", "multiprocessing", "deform_compat")


class _Process:
    def __init__(self, forked: bool = False) -> None:
        self.began, self.forked = 0.0, forked
        self.label: str | None = None
        self.settle: Callable[[], None] = lambda: None
        self.printed = False


_this: _Process | None = None


def arm() -> None:
    global _this
    if _this is None:
        _this = _Process()
        atexit.register(_print)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_start_afresh)


def _start_afresh() -> None:
    global _this
    _this = _Process(forked=True)


def note_first_call(settle: Callable[[], None]) -> None:
    """``settle`` completes the ledger's times."""
    from multiprocessing.util import Finalize

    assert _this is not None
    _this.label, _this.settle = _label(), settle  # by the end, a process group may be gone
    _this.began = perf_counter()
    atexit.register(_print)  # again, to come before the handlers that shut a device down
    if _is_worker():
        Finalize(None, _print, exitpriority=0)  # a forked one skips atexit


def _print() -> None:
    assert _this is not None
    if _this.printed:
        return
    _this.printed = True
    if ledger.layers:
        _this.settle()
        with ledger.lock:
            headline, *lines = text.table([*ledger.layers.values()], perf_counter() - _this.began)
    elif "torch" in sys.modules and not (_this.forked or _is_worker() or _is_tool()):
        headline, *lines = text.nothing_arrived(state.reported, state.reporting)
    else:
        return
    lines += findings.lines(state.reported)
    label = _label() if _this.label is None else _this.label
    report = "\n  ".join([f"deform_compat{label}: {headline}", *lines])
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr is None or closed
        sys.stderr.write(f"{report}\n")  # in one piece, since other ranks are writing too
        sys.stderr.flush()


def _is_worker() -> bool:
    module = sys.modules.get("multiprocessing")
    return module is not None and module.parent_process() is not None


def _is_tool() -> bool:
    """Such as torchrun, Inductor's compile workers, a fork server and our own commands."""
    main = sys.modules.get("__main__")
    names = vars(main) if main else {}
    home = str(getattr(names.get("main"), "__module__", ""))  # a console script imports its main
    torch_folders = tuple(path + os.sep for path in getattr(sys.modules["torch"], "__path__", ()))
    return (
        home.partition(".")[0] in _TOOLS
        or names.get("__name__") == "__mp_main__"
        or str(names.get("__file__")).startswith(torch_folders)
    )


def _label() -> str:
    assert _this is not None
    distributed: Any = sys.modules.get("torch.distributed")
    data: Any = sys.modules.get("torch.utils.data")
    parts = []
    if distributed and distributed.is_available() and distributed.is_initialized():
        parts.append(f"rank {distributed.get_rank()}")
    elif "RANK" in os.environ:
        parts.append(f"rank {os.environ['RANK']}")
    if data and (worker := data.get_worker_info()):
        parts.append(f"DataLoader worker {worker.id}")
    elif _this.forked or _is_worker():
        parts.append(f"process {os.getpid()}")
    return f" [{', '.join(parts)}]" if parts else ""
