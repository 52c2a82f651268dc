"""Hooks each exporter once it has loaded, for as long as anyone needs the hooks.

The package's docstring says what each hook is.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from deform_compat.export import torchvision_calls
from deform_compat.export.exporters import EXPORTERS, FUNCTION_WRITERS, Exporter
from deform_compat.export.foreign_functions import open_all_to_tracers
from deform_compat.process.import_hook import when_imported
from deform_compat.process.locks import Lock

_lock = Lock()
_failures: dict[str, str] = {}  # The error of each hook that failed, by its exporter's feature.


class SharedHooks:
    """Hooks that their first user installs, and that their last user undoes."""

    def __init__(self, attach: Callable[[ExitStack], None]) -> None:
        self._attach = attach
        self._users = 0
        self.unhook = ExitStack()

    def use(self, undo: ExitStack) -> None:
        with _lock:
            self._users += 1
            undo.callback(self._release)
            if self._users == 1:
                self._attach(self.unhook)

    def _release(self) -> None:
        with _lock:
            self._users -= 1
            if self._users == 0:
                self.unhook.close()


def _attach_all(exporters: Sequence[Exporter], unhook: ExitStack) -> None:
    for exporter in exporters:
        unhook.callback(_failures.pop, exporter.feature, None)
        for module in exporter.modules:
            stop_waiting = when_imported(module, partial(_attach, exporter, module, unhook))
            unhook.callback(stop_waiting)


def _attach(exporter: Exporter, module: str, unhook: ExitStack) -> None:
    try:
        exporter.attach(sys.modules[module], unhook)
    except Exception as error:
        _failures[exporter.feature] = f"{type(error).__name__}: {error}"
        raise  # The import hook turns it into a warning.


_FOR_EVERY_EXPORT = SharedHooks(partial(_attach_all, EXPORTERS))
FOR_DECOMPOSITION = SharedHooks(torchvision_calls.intercept)
FOR_FUNCTIONS = SharedHooks(partial(_attach_all, FUNCTION_WRITERS))


def install(undo: ExitStack) -> None:
    """The hooks that the patch needs. They stay until every caller's ``undo`` has closed."""
    _FOR_EVERY_EXPORT.use(undo)


def install_for_block(own_hooks: SharedHooks, undo: ExitStack) -> None:
    """A block needs the patch's hooks and its own, and may come without ``extensions``."""
    install(undo)
    own_hooks.use(undo)
    with _lock:  # They stay open until the last block or patch ends, since another may need them.
        open_all_to_tracers(_FOR_EVERY_EXPORT.unhook)


def lost_features() -> list[str]:
    """One line for each installed exporter that we cannot hook. It imports none of them."""
    lost = []
    for exporter in (*EXPORTERS, *FUNCTION_WRITERS):
        if exporter.feature in _failures:
            lost.append(f"{exporter.feature}: {_failures[exporter.feature]}")
        elif exporter.is_installed() and not exporter.has_hooked_name():
            missing = f"{exporter.modules[0]}.{exporter.hooked_name}"
            lost.append(f"{exporter.feature}: this version has no {missing}")
    return lost
