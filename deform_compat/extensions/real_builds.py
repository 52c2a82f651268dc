"""A real build keeps its calls, except those that it refuses or gets wrong.

What is hooked: each entry point of a real build is replaced, in its module, by a wrapper.
When: finder.py calls ``guard`` once the build has loaded, or at ``patch()`` if it had already.
The undo: the finder's undo puts the build's own functions back. What has been learnt about the
build is kept, so that a later ``patch()`` neither tries it nor warns again. A build that was wrong
keeps a thin wrapper on each backward, for the graphs whose forward we ran in its place.

The wrapper gives a call to our entry point of the same name in three cases:

- The build's results on that device were wrong in a trial (build_trial.py). Each entry point is
  tried once on each device, and only for gross faults. ``verify`` does not see the build's calls.
- The build refuses the device or the dtype.
- The call is a backward that must record a graph, which no real build does.

This module imports no torch until a wrapper is called.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, NamedTuple

from deform_compat.process.failures import one_line, warn
from deform_compat.process.modules import restore
from deform_compat.settings import state

if TYPE_CHECKING:
    from deform_compat.extensions.entry_points.facts import Facts

Function = Callable[..., object]
LoadOurs = Callable[[], Mapping[str, Function]]  # It gives our entry points by name.

# In a call that mixes devices, one of these matches too. Our entry point then raises its own error.
_REFUSAL = re.compile(
    r"not (implement(ed)?|supported) on (the )?cpu"
    r"|cpu version not implemented"
    r"|not compiled with gpu support"
    r"|implementation for device \S+ not found"
    r"|must be a (cuda|cpu) tensor"
    r"|not implemented for '\w+'"
    r"|no kernel image is available",
    re.IGNORECASE,
)
# The names of a build's functions that get a wrapper. Loading our module to ask for its names would
# import torch and most of this package, in a program that may never call one.
_ENTRY_POINT = re.compile(
    r"(ml_)?nms|(\w*deform|dcn|roi_align_(?!rotated)|roi_pool|sigmoid_focal)\w*(for|back)ward\w*"
)
_MOST_TRIALS = 4  # A bad or an empty call proves nothing, so the next one is tried too.

_wrappers: weakref.WeakSet[Function] = weakref.WeakSet()
_builds: weakref.WeakKeyDictionary[ModuleType, Build] = weakref.WeakKeyDictionary()


def guard(module: ModuleType, load_ours: LoadOurs, undo: ExitStack) -> None:
    """Wraps a real build's entry points."""
    for name, found in list(vars(module).items()):
        if _ENTRY_POINT.fullmatch(name) and inspect.isroutine(found):
            build = _build_of(module, load_ours)
            real = found.__wrapped__ if found is build.left_behind.get(name) else found  # type: ignore[union-attr]
            wrapper = functools.update_wrapper(build.guarded(name, real), real)
            setattr(module, name, wrapper)
            undo.callback(_unguard, module, name, wrapper, real)


def _unguard(module: ModuleType, name: str, wrapper: Function, real: Function) -> None:
    restore(module, name, wrapper, _builds[module].after_the_undo(name, real))


def is_guarded(function: object) -> bool:
    """Whether it is one of the wrappers that ``Build.guarded`` makes."""
    return type(function) is FunctionType and function in _wrappers


def is_any_loaded() -> bool:
    return any(sys.modules.get(module.__name__) is module for module in _builds)


class _Trial(NamedTuple):
    entry_point: str
    device: Hashable


class _Refusal(NamedTuple):
    entry_point: str
    device: Hashable
    dtype: Hashable


class Build:
    """What is known of one real build, for the life of the process."""

    def __init__(self, name: str, load_ours: LoadOurs) -> None:
        """``load_ours`` is called when our entry points are first needed."""
        self._name = name
        self._load_ours = load_ours
        self._ours: Mapping[str, Function] | None = None
        self._wrong_devices: set[Hashable] = set()
        self._refusals: set[_Refusal] = set()
        self._finished_trials: set[_Trial] = set()
        self._attempts: Counter[_Trial] = Counter()
        # Autograd numbers its nodes. Those below this may have a forward of ours on a wrong device.
        self._first_later_node = 0
        self.left_behind: dict[str, Function] = {}  # The wrappers that outlast the undo, by name.

    def guarded(self, name: str, real: Function) -> Function:
        """The wrapper for one of its entry points."""

        def wrapper(*arguments: object, **keywords: object) -> object:
            first = first_argument(arguments, keywords)
            device = getattr(first, "device", None)
            refusal = _Refusal(name, device, getattr(first, "dtype", None))
            is_ours = (
                device in self._wrong_devices
                or refusal in self._refusals
                or self._fails_its_trial(_Trial(name, device), real, arguments, keywords)
                or self._needs_our_graph(name)
            )
            ours = self._our(name) if is_ours else None
            if ours is not None:
                if device in self._wrong_devices:
                    self._mark_the_graph()
                return ours(*arguments, **keywords)
            try:
                return real(*arguments, **keywords)
            except RuntimeError as error:
                ours = self._our(name) if _is_a_refusal(error) else None
                if ours is None:
                    raise
                said = one_line(error)
            result = ours(*arguments, **keywords)
            # It is recorded only after ours has run, since a bad call says nothing of the device.
            self._refusals.add(refusal)
            self._note(name, device, f"refuses to run ({said})")
            return result

        _wrappers.add(wrapper)
        return wrapper

    def after_the_undo(self, name: str, real: Function) -> Function:
        """What the module gets back: its own function, unless that is a wrong build's backward.

        Such a backward would silently spoil the gradients of a graph that is still pending.
        """
        if not self._wrong_devices or self._backward_facts(name) is None:
            return real
        from deform_compat.core.private import running_node

        @functools.wraps(real)
        def for_pending_graphs(*arguments: object, **keywords: object) -> object:
            device = getattr(first_argument(arguments, keywords), "device", None)
            node = running_node()
            is_pending = node is not None and node._sequence_nr() < self._first_later_node
            ours = self._our(name) if is_pending and device in self._wrong_devices else None
            return (ours or real)(*arguments, **keywords)

        self.left_behind[name] = for_pending_graphs
        return for_pending_graphs

    def _mark_the_graph(self) -> None:
        from deform_compat.core.private import next_node_number

        self._first_later_node = max(self._first_later_node, next_node_number())

    def _our(self, name: str) -> Function | None:
        if self._ours is None:
            self._ours = self._load_ours()
        return self._ours.get(name)

    def _fails_its_trial(
        self,
        trial: _Trial,
        real: Function,
        arguments: Sequence[object],
        keywords: Mapping[str, object],
    ) -> bool:
        """Tries the entry point on a call like this one, unless its trial is over."""
        if trial.device is None or trial in self._finished_trials:
            return False
        from deform_compat.extensions import build_trial

        if not build_trial.can_run(arguments, keywords):
            return False
        verdict = build_trial.judge(real, self._our(trial.entry_point), arguments, keywords)
        self._attempts[trial] += 1
        if verdict.is_final or self._attempts[trial] >= _MOST_TRIALS:
            self._finished_trials.add(trial)
        if verdict.fault is None:
            return False
        self._distrust_on_device(trial, verdict.fault)
        return True

    def _distrust_on_device(self, trial: _Trial, fault: str) -> None:
        """It loses all its entry points there, since a build for another GPU is wrong in all."""
        name, device = trial
        if not self._wrong_devices:  # One warning is enough for a build.
            warn(
                f"{self._name}.{name} gives wrong results on {device} ({fault}), so we take this "
                f"build's calls there. It may have been built for another GPU. If you changed its "
                f"kernel on purpose, leave `extensions` off."
            )
        self._wrong_devices.add(device)
        self._note(name, device, f"gives wrong results ({fault})")

    def _needs_our_graph(self, name: str) -> bool:
        """Whether this is a backward under ``create_graph=True``, and ours can record that."""
        if not _is_differentiating_a_backward():
            return False
        facts = self._backward_facts(name)
        return facts is not None and facts.is_differentiable

    def _backward_facts(self, name: str) -> Facts | None:
        """What our entry point of that name declares, if it is a backward."""
        from deform_compat.extensions.entry_points.exposing import exposed_by
        from deform_compat.extensions.entry_points.facts import Kind

        exposed = exposed_by(self._our(name))
        if exposed is None or exposed.facts.kind is not Kind.BACKWARD:
            return None
        return exposed.facts

    def _note(self, name: str, device: object, why: str) -> None:
        notes = state.findings.setdefault(f"{self._name}.{name}", set())
        notes.add(f"{state.TAKEN} on {device}, where it {why}")


def first_argument(arguments: Sequence[object], keywords: Mapping[str, object]) -> object:
    """Every entry point begins with a tensor, which gives the device of the call."""
    if arguments:
        return arguments[0]
    return next(iter(keywords.values()), None)


def _build_of(module: ModuleType, load_ours: LoadOurs) -> Build:
    if module not in _builds:
        _builds[module] = Build(module.__name__, load_ours)
    return _builds[module]


def _is_a_refusal(error: RuntimeError) -> bool:
    """A build that lacks a device or a dtype raises a bare RuntimeError, so only the text tells."""
    return _REFUSAL.search(str(error)) is not None


def _is_differentiating_a_backward() -> bool:
    """Autograd leaves gradients enabled in a backward only under ``create_graph=True``."""
    import torch

    if not torch.is_grad_enabled():
        return False
    from deform_compat.core.private import running_node

    return running_node() is not None
