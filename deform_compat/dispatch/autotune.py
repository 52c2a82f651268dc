"""Times the back ends on an accelerator's first call of each kind, as ``cudnn.benchmark`` does.

Only calls that any back end may take are timed. For ``deform_conv2d``, that needs ``fast=True``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from time import perf_counter

import torch
from torch import Tensor

from deform_compat.core import errors, tensor_kinds
from deform_compat.core.device import device_of
from deform_compat.core.private import autocast_off
from deform_compat.dispatch import timings
from deform_compat.dispatch.routing import accelerator_order, load_backend, reasons
from deform_compat.dispatch.timings import Times
from deform_compat.operators.backend import AnyBackend, Kept
from deform_compat.operators.base import Call, Wanted
from deform_compat.operators.calls import requiring_grad
from deform_compat.process.failures import one_line, warn
from deform_compat.process.locks import Lock

Step = Callable[[], object]  # A forward or a backward.

_RUNS = 3
_lock = Lock()


def measure_rivals(call: Call, backward_for: Wanted | None = None) -> bool:
    """Times the back ends that accept the call, if there are several and one has no time yet.

    ``backward_for`` has the wanted gradients of a backward that comes without its forward.
    Gives False if every trial failed, as when memory is short, and a later call should try again.
    """
    if not timings.applies_to(call):
        return True
    backward_alone = backward_for is not None
    line = accelerator_order(call)
    untimed = _untimed(line, call, backward_alone)
    if len(line) < 2 or not untimed or not _can_time(call):
        return True
    if all(reasons(name, call) for name in untimed):
        return True
    rivals = [name for name in line if not reasons(name, call)]
    if len(rivals) < 2:
        return True
    # The backward stays on this thread: autograd's own may be waiting for the lock.
    with _lock, torch.autograd.set_multithreading_enabled(False):
        if not _untimed(rivals, call, backward_alone):
            return True  # Another thread was first.
        with torch.no_grad(), autocast_off():
            times = _race(rivals, call, backward_for)
        return timings.record(call, backward_alone, times)


def _untimed(names: Sequence[str], call: Call, backward_alone: bool) -> list[str]:
    times = timings.recorded_for(call, backward_alone) or {}
    return [name for name in names if name not in times]


def _can_time(call: Call) -> bool:
    """A trial needs real work to do, and must be free to wait for the device."""
    if 0 in call.output_shape or not tensor_kinds.is_ordinary_eager(call.tensors):
        return False
    device = device_of(call.input)
    return not device.is_lazy and not device.is_capturing_launches()


def _race(rivals: Sequence[str], call: Call, backward_for: Wanted | None) -> Times:
    times: Times = {}
    for name in rivals:
        backend = load_backend(call.operator, name)
        limit = timings.HOPELESS * min(times.values(), default=math.inf)
        try:
            times[name] = _milliseconds(_steps(backend, call, backward_for), call.input, limit)
        except Exception as error:
            times[name] = math.inf
            if not errors.is_out_of_memory(error):
                warn(f"{name} failed in autotuning on {call.input.device}: {one_line(error)}")
    return times


def _steps(backend: AnyBackend, call: Call, backward_for: Wanted | None) -> list[Step]:
    """What the back end would have to do for this call."""
    if not call.training:
        return [lambda: backend.forward(call)]
    wanted = backward_for or requiring_grad(call)
    grad = call.input.new_ones(call.output_shape)
    kept: Kept = ()

    def forward() -> None:
        nonlocal kept
        kept = ()  # Two runs' by-products at once could be what runs out of memory.
        _, kept = backend.forward_keeping(call)

    def backward() -> None:
        backend.backward_with(kept, call, grad, wanted)

    return [forward, backward] if backward_for is None else [backward]


def _milliseconds(steps: Sequence[Step], like: Tensor, limit: float) -> float:
    """The sum of each step's shortest time. It stops early once it is past the limit."""
    total = 0.0
    for step in steps:
        _time(step, like)  # The first run may compile, and waits for the program's own work.
        shortest = math.inf
        for _ in range(_RUNS):
            shortest = min(shortest, _time(step, like))
            if total + shortest > limit:
                return total + shortest
        total += shortest
    return total


def _time(step: Step, like: Tensor) -> float:
    start = perf_counter()
    step()
    device_of(like).wait(like.device)
    return (perf_counter() - start) * 1e3
