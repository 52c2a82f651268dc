"""Chooses the back end for a call: the first in the device's list with no reason to decline."""

from __future__ import annotations

import functools
import importlib.util
from dataclasses import dataclass
from typing import Any

from deform_compat.core.torch_state import device_type
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import Call, Operator, describe
from deform_compat.startup import names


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
def serves(operator: Operator[Any], name: str) -> bool:
    return importlib.util.find_spec(_module(operator, name)) is not None


@functools.cache
def load_backend(operator: Operator[Any], name: str) -> Backend[Any]:
    backend: Backend[Any] = importlib.import_module(_module(operator, name)).BACKEND
    return backend


def _module(operator: Operator[Any], name: str) -> str:
    return f"deform_compat.{names.BACKENDS[name]}.{operator.short_name}"


@functools.cache
def candidates(operator: Operator[Any], device_type: str, fast: bool) -> tuple[str, ...]:
    order = names.ORDER.get(device_type, names.OTHER_DEVICES)
    if fast:
        order = names.FAST_ORDER.get(device_type, order)
    return tuple(name for name in order if serves(operator, name))


def reasons(name: str, call: Call) -> list[str]:
    operator = call.operator
    if not serves(operator, name):
        return [f"it has no {operator.name}"]
    return load_backend(operator, name).reasons(call)


def _names(call: Call, forced: str | None) -> tuple[str, ...]:
    return (forced,) if forced else candidates(call.operator, device_type(call[0]), call.fast)


def choose(call: Call, forced: str | None) -> Route:
    declined: dict[str, list[str]] = {}
    for name in _names(call, forced):
        why = reasons(name, call)
        if not why:
            return Route(name, declined)
        declined[name] = why
    raise refusal(call, declined, forced)


def choose_plain_form(call: Call, forced: str | None) -> Route:
    """Only portable has a form that ``torch.func`` and forward-mode autograd can see through."""
    asked = _names(call, forced)
    why = "it cannot run under torch.func or forward-mode autograd"
    declined = {name: [why] for name in asked if name != "portable"}
    if "portable" not in asked:
        raise refusal(call, declined, forced)
    return Route("portable", declined)


def refusal(call: Call, declined: dict[str, list[str]], forced: str | None) -> RuntimeError:
    advice = f"\nDrop backend={forced!r} to let another back end take it." if forced else ""
    return RuntimeError(f"No back end can run {describe(call)}:{_list_reasons(declined)}{advice}")
