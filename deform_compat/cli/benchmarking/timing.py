"""Times competing functions in turns, so that a drifting machine treats them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from deform_compat.core.device import device_named

Task = Callable[[], object]

_ROUNDS = 5
_SECONDS_PER_TURN = 0.1
_SECONDS_IN_ALL = 1.5  # a slow contender sits out the later rounds
_SECONDS_ONCE = 5  # a call this long is not repeated
_PAUSE = 0.03  # lets the last contender's threads stop spinning


class Timing(NamedTuple):
    milliseconds: float  # the best call, which other programs disturb least
    spread: float  # the interquartile range over the median
    scratch_bytes: int | None  # peak memory beyond the results; known on CUDA only


def time_tasks(tasks: Mapping[str, Task], device: torch.device) -> dict[str, Timing]:
    seconds: dict[str, list[float]] = {name: [] for name in tasks}
    for round in range(_ROUNDS):
        for name, task in tasks.items():
            enough = _SECONDS_IN_ALL if len(seconds[name]) >= 2 else _SECONDS_ONCE
            if sum(seconds[name]) > enough:
                continue
            time.sleep(_PAUSE)
            first = _time_once(task, device)
            # A first call only warms up, unless it is long and has nothing to compile.
            is_slow_on_cpu = device.type == "cpu" and first > _SECONDS_IN_ALL
            if first > _SECONDS_PER_TURN and (round > 0 or is_slow_on_cpu):
                seconds[name].append(first)
                continue
            end = time.perf_counter() + _SECONDS_PER_TURN
            while True:
                seconds[name].append(_time_once(task, device))
                if time.perf_counter() >= end:
                    break
    return {name: _summary(seconds[name], _scratch(task, device)) for name, task in tasks.items()}


def _time_once(task: Task, device: torch.device) -> float:
    start = time.perf_counter()
    task()
    device_named(device.type).wait(device)
    return time.perf_counter() - start


def _scratch(task: Task, device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    _results = task()
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)


def _summary(seconds: list[float], scratch_bytes: int | None) -> Timing:
    # Doubled, since quantiles needs two values.
    low, median, high = statistics.quantiles(seconds * 2, n=4, method="inclusive")
    return Timing(min(seconds) * 1e3, (high - low) / median, scratch_bytes)
