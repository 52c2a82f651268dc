"""Makes every name for another package's function lead to ours, until the undo."""

from __future__ import annotations

import functools
import importlib
import inspect
import logging
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from deform_compat.process.locks import Lock
from deform_compat.rebinding.checkpoints import History

_logger = logging.getLogger("deform_compat")
replacements: dict[str, Callable[..., Any]] = {}


class _Token:
    """Lives as long as the autograd node that holds it."""


class CodeSwap:
    """The function stays the same object, so it pickles as before, and whoever holds it is served.

    It keeps its parameters too, which torch.compile remembers, and passes them on by position.
    """

    def __init__(self, function: Any) -> None:
        self.original = _copy(function)
        self.replacement: Callable[..., Any] | None = None
        self.is_on = False
        self.history = History()
        self._function, self._holders = function, 0

    def switch_on(self, undo: ExitStack) -> None:
        undo.callback(self._switch_off)
        with _lock:
            self.is_on = True
            self.history.note(True)
            self._holders += 1
            if self._holders == 1:
                self._forward()

    def is_outdated(self) -> bool:
        """Whether someone else has given the function new code, as a notebook's reload does."""
        return not self._holders and self._function.__code__ is not self.original.__code__

    def outlast(self, output: Tensor) -> None:
        """The forwarder stays while this result's graph lives, which may need a recomputation."""
        if output.grad_fn is not None:
            token = output.grad_fn.metadata["deform_compat"] = _Token()  # type: ignore[index]
            with _lock:
                self._holders += 1
            weakref.finalize(token, self._release)

    def _switch_off(self) -> None:
        self.is_on = False
        self.history.note(False)
        self._release()

    def _release(self) -> None:
        with _lock:
            self._holders -= 1
            if not self._holders:
                self._function.__code__, self.history = self.original.__code__, History()
                del self._function.__wrapped__

    def _forward(self) -> None:
        function, scratch = self._function, dict[str, Any]()
        key = f"{function.__module__}.{function.__qualname__}"
        parameters = ", ".join(inspect.signature(self.original).parameters)
        source = (
            f"def forwarder({parameters}):\n"
            f"    from {__name__} import replacements\n"
            f"    return replacements[{key!r}]({parameters})"
        )
        exec(compile(source, f"<deform_compat's {key}>", "exec"), scratch)
        assert self.replacement is not None
        replacements[key] = self.replacement  # it outlasts the undo, for a call that has just begun
        function.__wrapped__ = self.original  # for inspect and TorchScript
        function.__code__ = scratch["forwarder"].__code__.replace(co_name=function.__name__)


_lock = Lock()
_swaps: dict[object, CodeSwap] = {}  # for the life of the process, with what they have found out


def rebind(module: ModuleType, name: str, adapter: str, undo: ExitStack) -> None:
    """``adapter`` makes the replacement. It gives None for a function that it cannot read."""
    owner, _, attribute = name.rpartition(".")
    found = getattr(getattr(module, owner, None) if owner else module, attribute, None)
    if found is None:
        return
    home, _, maker = adapter.partition(".")
    replace = getattr(importlib.import_module(f"{__package__}.{home}"), maker)
    if can_swap_code(found):
        if found not in _swaps or _swaps[found].is_outdated():
            _swaps[found] = swap = CodeSwap(found)
            swap.replacement = replace(swap)
        if _swaps[found].replacement is not None:
            return _swaps[found].switch_on(undo)
    elif replacement := replace(found):
        replacement.__module__ = module.__name__  # so that a pickle names theirs
        replacement.__name__ = replacement.__qualname__ = name
        _swap_names(found, replacement)
        undo.callback(_swap_names, replacement, found)
        return
    _logger.info("%s.%s is left alone: its parameters have changed", module.__name__, name)


def can_swap_code(function: object) -> bool:
    return isinstance(function, FunctionType) and not function.__closure__


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    del functools.update_wrapper(copy, function).__wrapped__
    return copy


def _swap_names(old: object, new: object) -> None:
    """For what has no code of its own, such as an autograd function's ``apply``."""
    for module in tuple(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
            names.update({name: new for name, value in names.copy().items() if value is old})
