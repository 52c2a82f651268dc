"""Prints the report once, as the process ends. It imports no torch."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from deform_compat.report import findings, ledger, text, verdict
from deform_compat.settings import demands, state


class _Process:
    began, printed = 0.0, False
    label: str | None = None
    settle: Callable[[], None]  # from the first call on


_this = _Process()


@functools.cache
def arm() -> None:
    atexit.register(_print)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=vars(_this).clear)


def note_first_call(settle: Callable[[], None]) -> None:
    """``settle`` completes the ledger's times."""
    from multiprocessing.util import Finalize

    _this.label, _this.settle = _label(), settle  # by the end, a process group may be gone
    _this.began = perf_counter()
    atexit.register(_print)  # again, to come before the handlers that shut a device down
    if verdict.is_worker():
        Finalize(None, _print, exitpriority=0)  # a forked one skips atexit


def _print() -> None:
    if _this.printed:
        return
    _this.printed = True
    crash = verdict.uncaught_error()
    if ledger.layers:
        _this.settle()
        with ledger.lock:
            headline, *lines = text.table([*ledger.layers.values()], perf_counter() - _this.began)
        lines += findings.lines(state.reported)
        if crash is not None:
            lines.append(f"The program ended early, with {type(crash).__name__}.")
    elif not (demands.holds("report") and verdict.should_run_a_model()):
        return
    elif crash is not None:
        headline = f"the program ended early, with {type(crash).__name__}. No call had reached us."
        lines = findings.after_a_crash(state.reported, crash)
    else:
        when = "" if state.reporting else " while report was on"
        headline = f"no deformable call reached the patch{when}."
        lines = findings.advice(state.reported)
    label = _label() if _this.label is None else _this.label
    verdict.say(f"deform_compat{label}: {headline}", *lines)


def _label() -> str:
    distributed: Any = sys.modules.get("torch.distributed")
    data: Any = sys.modules.get("torch.utils.data")
    parts = []
    if distributed and distributed.is_available() and distributed.is_initialized():
        parts.append(f"rank {distributed.get_rank()}")
    elif "RANK" in os.environ:
        parts.append(f"rank {os.environ['RANK']}")
    if data and (worker := data.get_worker_info()):
        parts.append(f"DataLoader worker {worker.id}")
    elif verdict.is_worker():
        parts.append(f"process {os.getpid()}")
    return f" [{', '.join(parts)}]" if parts else ""
