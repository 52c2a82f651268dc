"""Gives a second import of this package the modules of the first.

``mock.patch.dict(sys.modules)`` forgets our modules when it ends, but torch keeps the operators and
kernels that they registered. A second copy could neither register its own nor steer the first's.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from deform_compat.process.import_hook import supply, whenever_matched

_kept: dict[str, ModuleType] = {}


def keep_modules() -> None:
    """Keeps each of our modules from here on. Like torch's registrations, this has no undo."""
    supply(_Restorer())
    whenever_matched(_is_ours_and_new, _keep)


def _is_ours_and_new(name: str) -> bool:
    return name.partition(".")[0] == "deform_compat" and name not in _kept


def _keep(name: str) -> None:
    _kept.setdefault(name, sys.modules[name])


class _Restorer:
    """The supplier and the loader of a module that was kept, but has left ``sys.modules``."""

    def find_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        is_reload = name in sys.modules
        if name in _kept and not is_reload:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # Python then makes a blank module.

    def exec_module(self, blank: ModuleType) -> None:
        """The import returns whatever ``sys.modules`` holds afterwards, so the blank is dropped."""
        sys.modules.update(_kept)
