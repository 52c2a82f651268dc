"""Chooses the back end for a call: the first in the device's list with no reason to decline."""

from __future__ import annotations

import functools
import importlib
from dataclasses import dataclass
from typing import Any

from deform_compat.core.backend import Backend
from deform_compat.core.calls import Call, describe
from deform_compat.core.torch_state import device_type
from deform_compat.dispatch import table


@dataclass
class Route:
    """The back end that takes a call, and why those ahead of it declined."""

    backend: str
    declined: dict[str, list[str]]

    def __str__(self) -> str:
        return f"runs on {self.backend}{_list_reasons(self.declined)}"


def _list_reasons(declined: dict[str, list[str]]) -> str:
    return "".join(f"\n  {name} declined: {'; '.join(why)}" for name, why in declined.items())


@functools.cache
def load_backend(operator: str, name: str) -> Backend[Any]:
    module, _, attribute = table.BACKENDS[operator][name].partition(":")
    backend: Backend[Any] = getattr(importlib.import_module(f"deform_compat.{module}"), attribute)()
    return backend


@functools.cache
def candidates(operator: str, device_type: str, fast: bool) -> tuple[str, ...]:
    order = table.ORDER.get(device_type, table.OTHER_DEVICES)
    if fast:
        order = table.FAST_ORDER.get(device_type, order)
    return tuple(name for name in order if name in table.BACKENDS[operator])


def reasons(name: str, call: Call) -> list[str]:
    if name not in table.BACKENDS[call.operator]:
        return [f"it has no {call.operator}"]
    return load_backend(call.operator, name).reasons(call)


def _names(call: Call, forced: str | None) -> tuple[str, ...]:
    return (forced,) if forced else candidates(call.operator, device_type(call.input), call.fast)


def choose(call: Call, forced: str | None) -> Route:
    declined: dict[str, list[str]] = {}
    for name in _names(call, forced):
        why = reasons(name, call)
        if not why:
            return Route(name, declined)
        declined[name] = why
    raise refusal(call, declined, forced)


def choose_differentiable(call: Call, forced: str | None) -> Route:
    """Only portable has a form that ``torch.func`` and forward-mode autograd can see through."""
    names = _names(call, forced)
    why = "it cannot run under torch.func or forward-mode autograd"
    declined = {name: [why] for name in names if name != "portable"}
    if "portable" not in names:
        raise refusal(call, declined, forced)
    return Route("portable", declined)


def refusal(call: Call, declined: dict[str, list[str]], forced: str | None) -> RuntimeError:
    advice = f"\nDrop backend={forced!r} to let another back end take it." if forced else ""
    return RuntimeError(f"No back end can run {describe(call)}:{_list_reasons(declined)}{advice}")
