"""Waits for the modules whose functions are rebound. It imports neither them nor torch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack

from deform_compat.names import FAST, GUARD, foreign
from deform_compat.process.import_hook import whenever_imported


def arm_for_fast() -> Callable[[], None]:
    return _arm(FAST)


def arm_for_extensions() -> Callable[[], None]:
    return _arm(GUARD)


def _arm(action: str) -> Callable[[], None]:
    """Rebinds in the modules that are loaded, and in the others as they load. Returns the undo."""
    undo, rows = ExitStack(), foreign(action)

    def rebind(module: str) -> None:
        from deform_compat.rebinding import swap

        for row in rows:
            if row.matches(module):
                swap.rebind(sys.modules[module], row.function, row.ours, undo)

    undo.callback(whenever_imported({row.ending for row in rows}, rebind))
    return undo.close
