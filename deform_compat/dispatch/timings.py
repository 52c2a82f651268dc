"""The times that autotune.py has measured, and that routing.py reads.

They last for the life of the process, so that a layer does not change its back end midway.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable

import torch

from deform_compat.operators.base import Call
from deform_compat.operators.calls import layer_of

Times = dict[str, float]  # Milliseconds for each back end, shortest first. A failure is infinite.

# A trial stops once it has taken so many times the best so far, which noise could not explain.
HOPELESS = 3

# A race in which all fail may have met a passing shortage of memory. After so many, it stands.
_MOST_FAILED_RACES = 4

_times: dict[Hashable, Times] = {}
_failed_races: Counter[Hashable] = Counter()
revision = 0  # It rises after each change to the times.


def applies_to(call: Call) -> bool:
    """Whether times may decide this call's route.

    A CPU's order is fixed. So is any in deterministic mode, whose results must repeat from one
    process to the next.
    """
    return call.fast and not call.input.is_cpu and not torch.are_deterministic_algorithms_enabled()


def recorded_for(call: Call, backward_alone: bool) -> Times | None:
    return _times.get(_key_of(call, backward_alone)) if applies_to(call) else None


def record(call: Call, backward_alone: bool, measured: Times) -> bool:
    """Adds to what is known of this kind of call. Gives False if the race should be run again."""
    global revision
    key = _key_of(call, backward_alone)
    if min(measured.values()) == math.inf:
        _failed_races[key] += 1
        if _failed_races[key] < _MOST_FAILED_RACES:
            return False
    times = _times.get(key, {}) | measured
    _times[key] = {name: times[name] for name in sorted(times, key=lambda name: times[name])}
    revision += 1
    return True


def _key_of(call: Call, backward_alone: bool) -> Hashable:
    """Calls of one layer share their times, if their outputs are of about one size."""
    size_class = math.prod(call.output_shape).bit_length() // 2  # Each is four times the last.
    return layer_of(call), call.input.device, call.training, backward_alone, size_class


def listed(times: Times | None) -> str:
    """A line for each back end, to follow a route."""
    if not times:
        return ""
    hopeless = HOPELESS * min(times.values())
    text = ""
    for name, time in times.items():
        if time == math.inf:
            text += f"\n  {name} failed or ran out of memory in autotuning"
        elif time > hopeless:
            text += f"\n  {name} took at least {time:.2f} ms"
        else:
            text += f"\n  {name} took {time:.2f} ms"
    return text
