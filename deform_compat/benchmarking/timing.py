"""Times competing functions in turns, so that a drifting machine treats them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

Task = Callable[[], object]

_ROUNDS = 3
_SECONDS_PER_TURN = 0.15
_PAUSE = 0.03  # lets the last contender's threads stop spinning


class Timing(NamedTuple):
    milliseconds: float  # the median
    spread: float  # the interquartile range over the median
    scratch_bytes: int | None  # peak memory beyond the results; known on CUDA only


def time_tasks(tasks: Mapping[str, Task], device: torch.device) -> dict[str, Timing]:
    seconds: dict[str, list[float]] = {name: [] for name in tasks}
    for round in range(_ROUNDS):
        for name, task in tasks.items():
            time.sleep(_PAUSE)
            if round == 0 or seconds[name][-1] < _SECONDS_PER_TURN:
                _time_once(task, device)  # warms up
            end = time.perf_counter() + _SECONDS_PER_TURN
            while True:
                seconds[name].append(_time_once(task, device))
                if time.perf_counter() >= end:
                    break
    return {name: _summary(seconds[name], _scratch(task, device)) for name, task in tasks.items()}


def _time_once(task: Task, device: torch.device) -> float:
    start = time.perf_counter()
    task()
    if device.type != "cpu":
        getattr(getattr(torch, device.type, None), "synchronize", lambda: None)()
    return time.perf_counter() - start


def _scratch(task: Task, device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    _results = task()
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)


def _summary(seconds: list[float], scratch_bytes: int | None) -> Timing:
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return Timing(median * 1e3, (high - low) / median, scratch_bytes)
