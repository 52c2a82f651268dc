"""Chooses the back end for a call: the first in line with no reason to decline.

The line is the device's own order, until autotune.py has timed the back ends on that kind of call.
Nothing here runs the call, times it or remembers it.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass

from deform_compat import names
from deform_compat.core.device import device_named
from deform_compat.core.tensor_kinds import is_unwrapped
from deform_compat.dispatch import timings
from deform_compat.dispatch.planar import Planar
from deform_compat.dispatch.timings import Times
from deform_compat.operators.backend import AnyBackend
from deform_compat.operators.base import AnyOperator, Call
from deform_compat.operators.calls import describe
from deform_compat.operators.conv import Conv

Declined = dict[str, list[str]]  # The reasons of each back end, by its name.


@dataclass
class Route:
    """Where a call goes, and why.

    Attributes:
        backend: the name of the back end that takes the call.
        declined: for each back end ahead of it, the reasons why that one declined.
        times: the milliseconds that each back end took, shortest first, if they were timed.
    """

    backend: str
    declined: Declined
    times: Times | None = None

    def __str__(self) -> str:
        return f"runs on {self.backend}{timings.listed(self.times)}{_listed(self.declined)}"


def choose(call: Call, forced: str | None, backward_alone: bool = False) -> Route:
    """The call's route, or an error with every back end's reasons.

    Args:
        forced: the back end that the user asked for. No other is tried.
        backward_alone: the call is a backward that came without its forward.
    """
    times = None if forced else timings.recorded_for(call, backward_alone)
    declined: Declined = {}
    for name in _line(call, forced, times):
        why_not = reasons(name, call, forced)
        if not why_not:
            return Route(name, declined, times)
        declined[name] = why_not
    raise _refusal(call, declined, forced)


def reasons(name: str, call: Call, forced: str | None = None) -> list[str]:
    """Why the back end of that name declines the call. With no reasons, it accepts."""
    if not serves(call.operator, name):
        return [f"it has no {call.operator.name}"]
    if name != "cpu_fallback" and is_unwrapped(call.input):
        return ["the call came inside a kernel, where this device's views do not work"]
    return backend_for(name, call, forced).reasons(call)


def _line(call: Call, forced: str | None, times: Times | None) -> Sequence[str]:
    """The back ends to ask, in order."""
    if forced:
        return [forced]
    if call.input.is_cpu:
        return candidates(call.operator, "cpu", call.fast)
    line = accelerator_order(call)
    if times:
        untimed = [name for name in line if name not in times]
        # Those that decline go first, so that the route says why they were not timed.
        declining = [name for name in untimed if reasons(name, call)]
        line = [*declining, *times, *[name for name in untimed if name not in declining]]
    return [*line, "cpu_fallback"]


def accelerator_order(call: Call) -> list[str]:
    """The device's order. A kernel that is likely slower goes last, but for portable."""

    def rank(name: str) -> int:
        if name == "portable":
            return 2
        return 1 if load_backend(call.operator, name).is_likely_slower(call) else 0

    return sorted(candidates(call.operator, call.input.device.type, call.fast), key=rank)


def choose_decomposition(call: Call, forced: str | None) -> Route:
    """Only portable has a form that ``torch.func`` and forward-mode autograd can see through."""
    line = [forced] if forced else candidates(call.operator, call.input.device.type, call.fast)
    why = "it cannot run under torch.func or forward-mode autograd, nor under a lazy device's modes"
    declined = {name: [why] for name in line if name != "portable"}
    if "portable" not in line:
        raise _refusal(call, declined, forced)
    return Route("portable", declined)


def _refusal(call: Call, declined: Declined, forced: str | None) -> RuntimeError:
    advice = f"\nDrop backend={forced!r} to let another back end take it." if forced else ""
    return RuntimeError(f"No back end can run {describe(call)}:{_listed(declined)}{advice}")


def _listed(declined: Declined) -> str:
    return "".join(f"\n  {name} declined: {'; '.join(why)}" for name, why in declined.items())


# From names to back ends. Each is imported when a call first asks it.


@functools.cache
def candidates(operator: AnyOperator, device_type: str, fast: bool) -> tuple[str, ...]:
    """The back ends in the device's order that have this operator."""
    device = device_named(device_type)
    order = device.fast_order if fast and device.fast_order else device.order
    return tuple(name for name in order if serves(operator, name))


@functools.cache
def serves(operator: AnyOperator, name: str) -> bool:
    """Whether the back end has a module for the operator."""
    return importlib.util.find_spec(_module_name(operator, name)) is not None


@functools.cache
def load_backend(operator: AnyOperator, name: str) -> AnyBackend:
    backend: AnyBackend = importlib.import_module(_module_name(operator, name)).BACKEND
    if isinstance(operator, Conv) and not backend.serves_any_operator:
        return backend if operator.rank in backend.ranks else Planar(backend)
    return backend


def backend_for(name: str, call: Call, forced: str | None) -> AnyBackend:
    backend = load_backend(call.operator, name)
    return backend.when_forced(call) if forced else backend


def _module_name(operator: AnyOperator, name: str) -> str:
    return f"deform_compat.{names.BACKENDS[name].format(operator.module_name)}"
