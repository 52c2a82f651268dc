"""Counts calls, and logs each new route once."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from deform_compat.report.verdict import note_reached
from deform_compat.settings import state

if TYPE_CHECKING:
    from deform_compat.dispatch.routing import Route
    from deform_compat.operators.base import Call

_logger = logging.getLogger("deform_compat")


def stats() -> dict[str, int]:
    """Forward calls per back end since the last ``patch()``, or since this ``patched()`` began."""
    before, now = state.scopes[-1].counted_before, dict(state.counts)
    return {name: n - before.get(name, 0) for name, n in now.items() if n != before.get(name)}


def count(route: Route) -> None:
    if not state.was_reached:
        note_reached()
    with state.counting:
        state.counts[route.backend] = state.counts.get(route.backend, 0) + 1


def log(call: Call, route: Route) -> None:
    data = call.input
    key = (type(call), data.is_cpu or data.device, data.dtype, route.backend, *route.declined)
    with state.counting:
        if key in state.dealt_with:
            return
        state.dealt_with.add(key)
    _logger.info("%s on %s, %s, %s", call.operator.name, data.device, data.dtype, route)
