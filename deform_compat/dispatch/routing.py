"""Chooses the back end for a call: the first in line with no reason to decline.

The line is the device's order, until autotuning has timed that kind of call.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deform_compat import names
from deform_compat.core.device import device_named
from deform_compat.core.torch_state import is_unwrapped
from deform_compat.dispatch import autotune
from deform_compat.dispatch.planar import Planar
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import Call, Operator, Wanted, describe

Declined = dict[str, list[str]]  # each back end's reasons


@dataclass
class Route:
    """The back end that takes a call, why those ahead of it declined, and any measured times."""

    backend: str
    declined: Declined
    times: dict[str, float] | None = None  # in milliseconds, the shortest first

    def __str__(self) -> str:
        return f"runs on {self.backend}{autotune.listed(self.times)}{_list_reasons(self.declined)}"


def _list_reasons(declined: Declined) -> str:
    return "".join(f"\n  {name} declined: {'; '.join(why)}" for name, why in declined.items())


@functools.cache
def serves(operator: Operator[Any], name: str) -> bool:
    return importlib.util.find_spec(_module(operator, name)) is not None


@functools.cache
def load_backend(operator: Operator[Any], name: str) -> Backend[Any]:
    backend: Backend[Any] = importlib.import_module(_module(operator, name)).BACKEND
    is_planar = operator.folder != operator.short_name and "{}" in names.BACKENDS[name]
    return Planar(backend) if is_planar else backend


def _module(operator: Operator[Any], name: str) -> str:
    return f"deform_compat.{names.BACKENDS[name].format(operator.folder)}"


@functools.cache
def candidates(operator: Operator[Any], device_type: str, fast: bool) -> tuple[str, ...]:
    device = device_named(device_type)
    order = (fast and device.fast_order) or device.order
    return tuple(name for name in order if serves(operator, name))


def backend_for(name: str, call: Call, forced: str | None) -> Backend[Any]:
    backend = load_backend(call.operator, name)
    return backend.when_forced(call) if forced else backend


def reasons(name: str, call: Call, forced: str | None = None) -> list[str]:
    operator = call.operator
    if not serves(operator, name):
        return [f"it has no {operator.name}"]
    if name != "cpu_fallback" and is_unwrapped(call.input):
        return ["the call came inside a kernel, where this device's views do not work"]
    return backend_for(name, call, forced).reasons(call)


def _names(call: Call, forced: str | None) -> tuple[str, ...]:
    return (forced,) if forced else candidates(call.operator, call.input.device.type, call.fast)


def choose(
    call: Call, forced: str | None, may_measure: bool = False, backward_for: Wanted | None = None
) -> Route:
    """``backward_for`` has the wanted gradients of a backward that comes without its forward."""
    declined: Declined = {}
    times = None
    if forced:
        line: Sequence[str] = (forced,)
    elif call.input.is_cpu:
        line = candidates(call.operator, "cpu", call.fast)
    else:
        line = _fixed_order(call)
        if call.fast and len(line) > 1:
            times = _times(call, line, declined, may_measure, backward_for)
            line = [name for name in dict.fromkeys((*(times or ()), *line)) if name not in declined]
        line = [*line, "cpu_fallback"]
    for name in line:
        why = reasons(name, call, forced)
        if not why:
            return Route(name, declined, times)
        declined[name] = why
    raise refusal(call, declined, forced)


def _fixed_order(call: Call) -> list[str]:
    """Kernels that are a second choice for this call go behind the others, but not portable."""
    return sorted(
        _names(call, None),
        key=lambda name: (name == "portable", load_backend(call.operator, name).yields(call)),
    )


def _times(
    call: Call, line: Sequence[str], declined: Declined, may_measure: bool, backward_for: Any
) -> dict[str, float] | None:
    """For this kind of call. A back end that accepts and has no time yet brings on autotuning."""
    kind = autotune.kind_of(call, backward_for is not None)
    times = autotune.recorded(kind)
    untimed = [name for name in line if name not in (times or ())]
    if not untimed or not (times or may_measure) or not autotune.can_time(call):
        return times
    declined.update({name: why for name in untimed if (why := reasons(name, call))})
    if not may_measure or len(declined) == len(untimed):
        return times
    accepting = [n for n in line if n not in declined and (n in untimed or not reasons(n, call))]
    if len(accepting) == 1:
        return times
    backends = [load_backend(call.operator, name) for name in accepting]
    return autotune.tune(kind, backends, call, backward_for)


def choose_decomposition(call: Call, forced: str | None) -> Route:
    """Only portable has a form that ``torch.func`` and forward-mode autograd can see through."""
    asked = _names(call, forced)
    why = "it cannot run under torch.func or forward-mode autograd, nor under a lazy device's modes"
    declined = {name: [why] for name in asked if name != "portable"}
    if "portable" not in asked:
        raise refusal(call, declined, forced)
    return Route("portable", declined)


def refusal(call: Call, declined: Declined, forced: str | None) -> RuntimeError:
    advice = f"\nDrop backend={forced!r} to let another back end take it." if forced else ""
    return RuntimeError(f"No back end can run {describe(call)}:{_list_reasons(declined)}{advice}")
