"""Times a call on any device, without making an accelerator wait for each one."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import torch_state
from deform_compat.report.ledger import Tally, lock

Stop = Callable[[], None]

_HAVE_EVENTS = ("cuda", "npu")
_READ_FROM, _MOST_PENDING = 128, 1024  # pairs of events

# By process: a forked child may neither read nor free its parent's events.
_pending: dict[int, collections.deque[tuple[Any, ...]]] = collections.defaultdict(collections.deque)


def start(tally: Tally, size: int, like: Tensor) -> Stop | None:
    """For a call that has just been counted. None leaves it untimed."""
    if like.is_cpu:
        return _on_host(tally, size, wait=lambda: None)
    if torch_state.is_lazy(like) or torch_state.is_capturing_stream():
        return None
    module = getattr(torch, like.device.type, None)
    if like.device.type in _HAVE_EVENTS and hasattr(module, "Event"):
        return _by_events(tally, size, module, like.device)
    if tally.calls.bit_length() > (tally.calls - 1).bit_length():  # calls 1, 2, 4, 8...
        return _on_host(tally, size, wait=lambda: torch.zeros(1, device=like.device).cpu())
    return None


def _on_host(tally: Tally, size: int, wait: Callable[[], object]) -> Stop:
    wait()
    began = perf_counter()

    def stop() -> None:
        wait()
        seconds = perf_counter() - began
        with lock:
            tally.add_time(size, seconds)

    return stop


def _by_events(tally: Tally, size: int, module: Any, device: torch.device) -> Stop | None:
    pending = _pending[os.getpid()]
    if len(pending) >= _READ_FROM:
        _read(pending, wait=False)
    if len(pending) >= _MOST_PENDING:
        return None
    stream = module.current_stream(device)
    began, ended = module.Event(enable_timing=True), module.Event(enable_timing=True)
    began.record(stream)

    def stop() -> None:
        ended.record(stream)
        pending.append((began, ended, tally, size))

    return stop


def _read(pending: collections.deque[tuple[Any, ...]], wait: bool) -> None:
    with lock:
        while pending and (wait or pending[0][1].query()):
            began, ended, tally, size = pending.popleft()
            if wait:
                ended.synchronize()
            tally.add_time(size, began.elapsed_time(ended) / 1e3)


def settle() -> None:
    """Waits for the calls that are still on a device."""
    with contextlib.suppress(RuntimeError):  # the program may be ending because the device failed
        _read(_pending[os.getpid()], wait=True)
