"""Gives a second import the modules of the first.

``mock.patch.dict(sys.modules)`` forgets them, but torch keeps the operators and kernels that they
registered. A second copy could neither register its own nor steer those.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from deform_compat.process.import_hook import supply, whenever_matched

_modules: dict[str, ModuleType] = {}


def keep_modules() -> None:
    supply(_Restorer())
    whenever_matched(
        lambda name: name.partition(".")[0] == "deform_compat" and name not in _modules,
        lambda name: _modules.setdefault(name, sys.modules[name]),
    )


class _Restorer:
    def find_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        if name in _modules and name not in sys.modules:  # a reload finds it there
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, blank: ModuleType) -> None:
        """The import returns whatever ``sys.modules`` holds afterwards."""
        sys.modules.update(_modules)
