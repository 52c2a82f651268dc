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

from deform_compat.core.device import device_of
from deform_compat.report.ledger import Tally, lock

Stop = Callable[[], None]

_READ_FROM, _MOST_PENDING = 128, 1024  # pairs of events

# By process: a forked child may neither read nor free its parent's events.
_pending: dict[int, collections.deque[tuple[Any, ...]]] = collections.defaultdict(collections.deque)


def start(tally: Tally, size: int, like: Tensor) -> Stop | None:
    """For a call that has just been counted. None leaves it untimed."""
    device = device_of(like)
    if device.is_lazy or device.is_capturing():
        return None
    if device.has_events and hasattr(device.module, "Event"):
        return _by_events(tally, size, device.module, like.device)
    if like.is_cpu or tally.calls.bit_length() > (tally.calls - 1).bit_length():  # 1, 2, 4, 8...
        return _on_host(tally, size, wait=lambda: device.wait(like.device))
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
        while pending:
            began, ended, tally, size = pending[0]
            if wait:
                ended.synchronize()
            elif not ended.query():
                return
            pending.popleft()
            tally.add_time(size, began.elapsed_time(ended) / 1e3)


def settle() -> None:
    """Waits for the calls that are still on a device."""
    with contextlib.suppress(RuntimeError):  # the program may be ending because the device failed
        _read(_pending[os.getpid()], wait=True)
