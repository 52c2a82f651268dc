"""Times the back ends on an accelerator's first call of each kind, as ``cudnn.benchmark`` does."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import torch_state
from deform_compat.core.device import device_of
from deform_compat.core.private import autocast_off
from deform_compat.operators.backend import Backend, Kept
from deform_compat.operators.base import Call, Wanted, layer_of, requiring_grad
from deform_compat.process.import_hook import one_line, warn
from deform_compat.process.locks import Lock
from deform_compat.settings import state

Step = Callable[[], object]

_RUNS = 3
_HOPELESS = 3  # times the best so far: more than noise could explain

_times: dict[Hashable, dict[str, float]] = {}
_lock = Lock()


def kind_of(call: Call, backward_alone: bool = False) -> Hashable:
    """The layer, without the sizes that vary. Each size class is four times the one before."""
    size_class = math.prod(call.output_shape).bit_length() // 2
    return layer_of(call), call.input.device, call.training, backward_alone, size_class


def recorded(kind: Hashable) -> dict[str, float] | None:
    """Deterministic mode gets none: its results must repeat from one process to the next."""
    return None if torch.are_deterministic_algorithms_enabled() else _times.get(kind)


def can_time(call: Call) -> bool:
    return not (
        torch.are_deterministic_algorithms_enabled()
        or not torch_state.is_ordinary_eager(call.tensors)
        or device_of(call.input).is_lazy
        or device_of(call.input).is_capturing()
        or 0 in call.output_shape
    )


def tune(
    kind: Hashable, backends: Sequence[Backend[Any]], call: Call, backward_for: Wanted | None
) -> dict[str, float] | None:
    """Times the back ends on the call, and remembers that unless they all fail."""
    # The backward stays on this thread: autograd's own may be waiting for the lock.
    with _lock, torch.autograd.set_multithreading_enabled(False):
        known = _times.get(kind, {})
        if any(backend.name not in known for backend in backends):  # or another thread was first
            with torch.no_grad(), autocast_off():
                found = _race(backends, call, backward_for)
            if min(found.values()) < math.inf:
                times = known | found
                _times[kind] = {name: times[name] for name in sorted(times, key=times.__getitem__)}
                state.epoch += 1
        return _times.get(kind)


def _steps(backend: Backend[Any], call: Call, backward_for: Wanted | None) -> list[Step]:
    if not call.training:
        return [lambda: backend.forward(call)]
    wanted = backward_for or requiring_grad(call)
    grad = call.input.new_ones(call.output_shape)
    kept: Kept = ()

    def forward() -> None:
        nonlocal kept
        kept = ()  # two at once could be what runs out of memory
        _, kept = backend.forward_keeping(call)

    def backward() -> None:
        backend.backward_with(kept, call, grad, wanted)

    return [forward, backward] if backward_for is None else [backward]


def _race(
    backends: Sequence[Backend[Any]], call: Call, backward_for: Wanted | None
) -> dict[str, float]:
    """The milliseconds that each one takes; infinite if it fails."""
    times: dict[str, float] = {}
    for backend in backends:
        name, limit = backend.name, _HOPELESS * min(times.values(), default=math.inf)
        try:
            times[name] = _milliseconds(_steps(backend, call, backward_for), call.input, limit)
        except Exception as error:
            times[name] = math.inf
            if not torch_state.is_out_of_memory(error):
                warn(f"{name} failed in autotuning on {call.input.device}: {one_line(error)}")
    return times


def _milliseconds(steps: Sequence[Step], like: Tensor, limit: float) -> float:
    """Stops once it is past the limit."""
    total = 0.0
    for step in steps:
        _time(step, like)  # the first run may compile, and waits for the program's own work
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


def listed(times: Mapping[str, float] | None) -> str:
    """One line each, to follow a route."""
    if not times:
        return ""
    limit = _HOPELESS * min(times.values())
    return "".join(
        f"\n  {name} failed or ran out of memory in autotuning"
        if time == math.inf
        else f"\n  {name} took {'at least ' * (time > limit)}{time:.2f} ms"
        for name, time in times.items()
    )
