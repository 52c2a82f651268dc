"""Times a call on any device, without making an accelerator wait for each one."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict, deque
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from deform_compat.core.device import Device, device_of
from deform_compat.report.ledger import Tally, lock

Stop = Callable[[], None]

_READ_FROM = 128  # With this many calls pending, the finished ones are entered in the ledger.
_MOST_PENDING = 1024  # With this many, the device is far behind, and new calls go untimed.


class _Event(Protocol):
    """``torch.cuda.Event``, or another device's."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end: _Event, /) -> float: ...


class _PendingCall(NamedTuple):
    """A call that the device may not have finished."""

    began: _Event
    ended: _Event
    tally: Tally
    size: int


# The key is a process ID, because a forked child may neither read nor free its parent's events.
_pending: dict[int, deque[_PendingCall]] = defaultdict(deque)


def start(tally: Tally, size: int, like: Tensor) -> Stop | None:
    """Starts the clock of a call that ``tally`` has just counted, on the device of ``like``.

    Returns the function that stops the clock, or None if the call goes untimed.
    """
    descriptor = device_of(like)
    if descriptor.is_lazy or descriptor.is_capturing_launches():
        return None
    if descriptor.has_events and hasattr(descriptor.module, "Event"):
        return _start_with_events(tally, size, descriptor, like.device)
    # A wait stalls an accelerator, so only its calls 1, 2, 4, 8 and so on are timed.
    if like.is_cpu or _is_power_of_two(tally.calls):
        return _start_on_host(tally, size, descriptor, like.device)
    return None


def settle() -> None:
    """Waits for the calls that are still on a device, and enters their times."""
    with contextlib.suppress(RuntimeError):  # The program may be ending because the device failed.
        _enter_times(_pending[os.getpid()], wait=True)


def _is_power_of_two(number: int) -> bool:
    return bin(number).count("1") == 1


def _start_on_host(tally: Tally, size: int, descriptor: Device, device: torch.device) -> Stop:
    descriptor.wait(device)
    began = perf_counter()

    def stop() -> None:
        descriptor.wait(device)
        seconds = perf_counter() - began
        with lock:
            tally.add_time(size, seconds)

    return stop


def _start_with_events(
    tally: Tally, size: int, descriptor: Device, device: torch.device
) -> Stop | None:
    pending = _pending[os.getpid()]
    if len(pending) >= _READ_FROM:
        _enter_times(pending, wait=False)
    if len(pending) >= _MOST_PENDING:
        return None
    module = descriptor.module
    stream = module.current_stream(device)
    began = module.Event(enable_timing=True)
    ended = module.Event(enable_timing=True)
    began.record(stream)

    def stop() -> None:
        ended.record(stream)
        pending.append(_PendingCall(began, ended, tally, size))

    return stop


def _enter_times(pending: deque[_PendingCall], wait: bool) -> None:
    """Goes from the oldest call on. Without ``wait``, it stops at the first unfinished one."""
    with lock:
        while pending:
            call = pending[0]
            if wait:
                call.ended.synchronize()
            elif not call.ended.query():
                return
            pending.popleft()
            milliseconds = call.began.elapsed_time(call.ended)
            call.tally.add_time(call.size, milliseconds / 1e3)
