"""Settles which back end runs a forward."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from deform_compat.dispatch.autotune import measure_rivals
from deform_compat.dispatch.counts import log
from deform_compat.dispatch.routing import Route, backend_for, choose
from deform_compat.operators.backend import AnyBackend
from deform_compat.operators.base import Call


class Decision(NamedTuple):
    route: Route
    backend: AnyBackend
    is_measured: bool  # False if the trials failed, and a later call is to repeat them.
    prepared: Callable[[Call], Tensor] | None = None  # See ``Backend.prepared``.


def decide(call: Call, forced: str | None) -> Decision:
    """``forced`` names the back end that the user asked for, if any."""
    is_measured = True if forced else measure_rivals(call)
    route = choose(call, forced)
    log(call, route)
    return Decision(route, backend_for(route.backend, call, forced), is_measured)
