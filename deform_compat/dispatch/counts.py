"""Counts calls, and logs each new route once."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from deform_compat.report.verdict import note_reached
from deform_compat.settings import state

if TYPE_CHECKING:  # ``stats()`` must work without importing torch.
    from deform_compat.dispatch.routing import Route
    from deform_compat.operators.base import Call

_logger = logging.getLogger("deform_compat")


def stats() -> dict[str, int]:
    """Counts the forward calls that each back end has run.

    The count starts at the last ``patch()``. In a ``patched()`` block, it starts with the block.

    Returns:
        A new dict from a back end's name to its number of calls. One with no call is left out.

    Examples:
        >>> import torch, deform_compat
        >>> input, weight = torch.rand(1, 4, 8, 8), torch.rand(6, 4, 3, 3)
        >>> offset = torch.zeros(1, 18, 6, 6)
        >>> with deform_compat.patched(backend="portable"):
        ...     output = deform_compat.deform_conv2d(input, offset, weight)
        ...     deform_compat.stats()
        {'portable': 1}
    """
    before = state.scopes[-1].counted_before
    now = dict(state.counts)  # A copy, since another thread may be counting.
    since = {name: calls - before.get(name, 0) for name, calls in now.items()}
    return {name: calls for name, calls in since.items() if calls}


def count(route: Route) -> None:
    if not state.was_reached:
        note_reached()
    with state.counting:
        state.counts[route.backend] = state.counts.get(route.backend, 0) + 1


def log(call: Call, route: Route) -> None:
    input = call.input
    log_key = (type(call), input.device, input.dtype, route.backend, *route.declined)
    with state.counting:
        if log_key in state.dealt_with:
            return
        state.dealt_with.add(log_key)
    _logger.info("%s on %s, %s, %s", call.operator.name, input.device, input.dtype, route)
