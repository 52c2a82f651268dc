"""Hands the settings to the workers that ``multiprocessing`` starts afresh. It imports no torch.

A forked worker has them anyway, and so has any process that reads DEFORM_COMPAT.

A spawned worker first unpickles a dictionary from its parent, and only then imports the script.
We add an entry to that dictionary, whose unpickling switches the patch on.
"""

from __future__ import annotations

import functools
import os
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack

from deform_compat.process.import_hook import when_imported
from deform_compat.process.modules import PACKAGE_FOLDER, restore
from deform_compat.settings.state import Settings

_SPAWN = "multiprocessing.spawn"

_undo = ExitStack()


class _CallWhenUnpickled:
    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._function = function
        self._arguments = arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._function, self._arguments


def hand_over(settings: Settings | None, start: Callable[[Settings], None]) -> None:
    """Has each new worker call ``start(settings)``. With None, workers are left as they were."""
    _undo.close()
    if settings is None:
        return
    # The worker does not have its parent's sys.path yet, which may be the only way to this package.
    its_path = _CallWhenUnpickled(pkgutil.resolve_name, "sys:path")
    calls = [
        _CallWhenUnpickled(list.append, its_path, os.path.dirname(PACKAGE_FOLDER)),
        _CallWhenUnpickled(start, settings),
    ]
    _undo.callback(when_imported(_SPAWN, functools.partial(_add_to_the_dictionary, calls)))


def _add_to_the_dictionary(calls: list[_CallWhenUnpickled]) -> None:
    spawn = sys.modules[_SPAWN]
    real = spawn.get_preparation_data

    @functools.wraps(real)
    def get_preparation_data(name: str) -> dict[str, object]:
        return {**real(name), "deform_compat": calls}

    vars(spawn)["get_preparation_data"] = get_preparation_data
    _undo.callback(restore, spawn, "get_preparation_data", get_preparation_data, real)
