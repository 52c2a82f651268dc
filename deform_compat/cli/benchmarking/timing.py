"""Times competing functions in turns, so that a drifting machine treats them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from deform_compat.core.device import device_named

Task = Callable[[], object]

_ROUNDS = 5  # In each round, every task has one turn.
_SECONDS_PER_TURN = 0.1
_SECONDS_IN_ALL = 1.5  # A task that has used this up, in two calls or more, gets no more turns.
_SECONDS_ONCE = 5  # A call this long is not repeated.
_PAUSE = 0.03  # It lets the previous task's threads stop spinning.


class Timing(NamedTuple):
    milliseconds: float  # of the best call, which other programs disturb least
    spread: float  # the interquartile range over the median
    scratch_bytes: int | None  # the peak memory beyond the results, which is known only on CUDA


def time_tasks(tasks: Mapping[str, Task], device: torch.device) -> dict[str, Timing]:
    seconds: dict[str, list[float]] = {name: [] for name in tasks}
    for round_number in range(_ROUNDS):
        for name, task in tasks.items():
            if not _has_had_enough(seconds[name]):
                time.sleep(_PAUSE)
                seconds[name] += _take_turn(task, device, is_first_turn=round_number == 0)
    return {
        name: Timing(
            milliseconds=min(seconds[name]) * 1e3,
            spread=_spread(seconds[name]),
            scratch_bytes=_scratch_bytes(task, device),
        )
        for name, task in tasks.items()
    }


def _has_had_enough(seconds: list[float]) -> bool:
    allowance = _SECONDS_IN_ALL if len(seconds) >= 2 else _SECONDS_ONCE
    return sum(seconds) > allowance


def _take_turn(task: Task, device: torch.device, is_first_turn: bool) -> list[float]:
    """The seconds of each call that counts. A turn's opening call usually only warms up."""
    opening = _time_once(task, device)
    # In the first turn the opening call may have compiled a kernel, though not on a CPU.
    is_slow_on_cpu = device.type == "cpu" and opening > _SECONDS_IN_ALL
    can_be_trusted = is_slow_on_cpu or not is_first_turn
    if opening > _SECONDS_PER_TURN and can_be_trusted:
        return [opening]
    end = time.perf_counter() + _SECONDS_PER_TURN
    seconds = [_time_once(task, device)]
    while time.perf_counter() < end:
        seconds.append(_time_once(task, device))
    return seconds


def _time_once(task: Task, device: torch.device) -> float:
    start = time.perf_counter()
    task()
    device_named(device.type).wait(device)
    return time.perf_counter() - start


def _spread(seconds: list[float]) -> float:
    # Each value is given twice, because quantiles() refuses a single one.
    low, median, high = statistics.quantiles(seconds + seconds, n=4, method="inclusive")
    return (high - low) / median


def _scratch_bytes(task: Task, device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    _results = task()  # They are kept alive, so that their memory counts as still allocated.
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
