"""Counts calls, and logs each new route once."""

from __future__ import annotations

import logging
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deform_compat.core.calls import Call
    from deform_compat.dispatch.routing import Route

_logger = logging.getLogger("deform_compat")
_counts: dict[str, int] = {}
_logged: set[tuple[object, ...]] = set()
verified: set[str] = set()  # what verify=True has dealt with
_lock = threading.Lock()


def stats() -> dict[str, int]:
    """Forward calls per back end since the last ``patch()``."""
    with _lock:
        return dict(_counts)


def reset() -> None:
    with _lock:
        _counts.clear()
        _logged.clear()
        verified.clear()


def record(call: Call, route: Route) -> None:
    input = call.input
    key = (call.operator, input.is_cpu or input.device, input.dtype, route.backend, *route.declined)
    with _lock:
        _counts[route.backend] = _counts.get(route.backend, 0) + 1
        if key in _logged:
            return
        _logged.add(key)
    _logger.info("%s on %s, %s, %s", call.operator, input.device, input.dtype, route)
