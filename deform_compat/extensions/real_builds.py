"""A real build keeps its calls, except those that it refuses or gets wrong."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from deform_compat.names import ENTRY_POINTS
from deform_compat.process.import_hook import one_line, warn
from deform_compat.process.modules import is_entry_point, loaded, restore
from deform_compat.settings import state

# What the extensions say. In a call that mixes devices, ours then raises its own error.
_REFUSAL = re.compile(
    r"not (implement(ed)?|supported) on (the )?cpu"
    r"|not compiled with gpu support"
    r"|implementation for device \S+ not found"
    r"|must be a (cuda|cpu) tensor"
    r"|not implemented for '\w+'"
    r"|no kernel image is available",
    re.IGNORECASE,
)
# Those that a supplied module may have. Loading it to ask would import all of ours.
_ENTRY_POINT = re.compile(
    r"nms|(\w*deform|dcn|roi_align_(?!rotated)|sigmoid_focal)\w*(for|back)ward\w*"
)
_MOST_TRIALS = 4  # a bad or an empty call proves nothing, so the next is tried

_guarded = weakref.WeakSet[FunctionType]()


def guard(module: ModuleType, supplied: ModuleSpec, undo: ExitStack) -> None:
    """Puts ``Build.guarded`` around each of a real build's entry points."""
    entry_points = {
        name: real
        for name, real in vars(module).items()
        if _ENTRY_POINT.fullmatch(name) and inspect.isroutine(real)
    }
    for name, real in entry_points.items():
        function = functools.update_wrapper(_build_of(module, supplied).guarded(name, real), real)
        setattr(module, name, function)
        undo.callback(restore, module, name, function, real)


def is_guarded(function: object) -> bool:
    return type(function) is FunctionType and function in _guarded


def is_any_loaded() -> bool:
    return any(sys.modules.get(module.__name__) is module for module in _builds)


class Build:
    """What is known of one, for the life of the process. ``load()`` gives our functions."""

    def __init__(self, name: str, load: Callable[[], Mapping[str, Any]]) -> None:
        self._name, self._load = name, load
        self._ours: Mapping[str, Any] | None = None
        self._wrong_on: set[Hashable] = set()  # devices
        self._refused: set[Hashable] = set()  # entry points, each with a device and a dtype
        self._settled: set[Hashable] = set()  # entry points, each with a device
        self._trials = Counter[Hashable]()

    def guarded(self, name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        has_derivatives = "backward" in name and is_entry_point(name, ENTRY_POINTS)

        def function(*arguments: Any, **keywords: Any) -> Any:
            first = next(iter((*arguments, *keywords.values())), None)
            device, dtype = getattr(first, "device", None), getattr(first, "dtype", None)
            is_taken = device in self._wrong_on or (name, device, dtype) in self._refused
            if not is_taken and device is not None and (name, device) not in self._settled:
                is_taken = self._is_found_wrong(name, real, device, arguments, keywords)
            if (is_taken or (has_derivatives and _needs_a_graph())) and (ours := self._our(name)):
                return ours(*arguments, **keywords)
            try:
                return real(*arguments, **keywords)
            except RuntimeError as error:
                if not _REFUSAL.search(str(error)) or (ours := self._our(name)) is None:
                    raise
                refusal = one_line(error)
            result = ours(*arguments, **keywords)
            # Only now, since a bad call says nothing about the device.
            self._refused.add((name, device, dtype))
            self._note(name, device, f"refuses to run ({refusal})")
            return result

        _guarded.add(function)  # type: ignore[arg-type]
        return function

    def _our(self, name: str) -> Any:
        """Our entry point of that name, or None."""
        if self._ours is None:
            self._ours = self._load()
        return self._ours.get(name)

    def _is_found_wrong(
        self,
        name: str,
        real: Callable[..., Any],
        device: Hashable,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> bool:
        from deform_compat.extensions import build_trial

        if not build_trial.can_run(arguments, keywords):
            return False
        fault = build_trial.fault_of(name, real, self._our(name), arguments, keywords)
        self._trials[name, device] += 1
        if fault is not None or self._trials[name, device] >= _MOST_TRIALS:
            self._settled.add((name, device))
        if not fault:
            return False
        if not self._wrong_on:
            warn(
                f"{self._name}.{name} gives wrong results on {device} ({fault}), so we take this "
                f"build's calls there. It may have been built for another GPU. If you changed its "
                f"kernel on purpose, leave `extensions` off."
            )
        self._wrong_on.add(device)
        self._note(name, device, f"gives wrong results ({fault})")
        return True

    def _note(self, name: str, device: object, why: str) -> None:
        notes = state.findings.setdefault(f"{self._name}.{name}", set())
        notes.add(f"{state.TAKEN} on {device}, where it {why}")


_builds = weakref.WeakKeyDictionary[ModuleType, Build]()


def _build_of(module: ModuleType, supplied: ModuleSpec) -> Build:
    """So that a later ``patch()`` neither tries it nor warns again."""
    if module not in _builds:
        _builds[module] = Build(module.__name__, lambda: vars(loaded(supplied)))
    return _builds[module]


def _needs_a_graph() -> bool:
    """Whether this is a backward under ``create_graph=True``. A real build records none."""
    import torch

    from deform_compat.core.private import running_node

    return torch.is_grad_enabled() and running_node() is not None
