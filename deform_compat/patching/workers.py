"""Hands the settings to the workers that ``multiprocessing`` starts afresh. It imports no torch.

A forked worker has them anyway, and so has any process that reads DEFORM_COMPAT.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from deform_compat.settings.state import Settings

_Adopt = Callable[[Settings], None]
_KEY = "deform_compat"


class _Inheritance:
    """It calls ``adopt(settings)`` in the process that unpickles it."""

    def __init__(self, adopt: _Adopt, settings: Settings) -> None:
        self._adopt = adopt
        self._settings = settings

    def __reduce__(self) -> tuple[object, tuple[_Adopt, Settings]]:
        return _inherit, (self._adopt, self._settings)


def _inherit(adopt: _Adopt, settings: Settings) -> _Inheritance:
    adopt(settings)
    return _Inheritance(adopt, settings)  # The worker's own workers get it in turn.


def bequeath(settings: Settings, adopt: _Adopt) -> None:
    """Each new worker calls ``adopt(settings)`` before its work."""
    _inherited()[_KEY] = _Inheritance(adopt, settings)


def bequeath_nothing() -> None:
    if "multiprocessing" in sys.modules:
        _inherited().pop(_KEY, None)


def _inherited() -> dict[str, object]:
    """Each new ``Process`` gets a copy of this, which is pickled with it."""
    from multiprocessing import current_process

    config: dict[str, object] = vars(current_process())["_config"]
    return config
