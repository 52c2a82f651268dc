"""Makes every name for another package's function lead to ours, until the undo."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

from torch import Tensor

from deform_compat.process.locks import Lock
from deform_compat.process.modules import copy_of, name_of
from deform_compat.rebinding.checkpoints import History

replacements: dict[str, Callable[..., Any]] = {}


class _Token:
    """Lives as long as the autograd node that holds it."""


class CodeSwap:
    """The function stays the same object, so it pickles as before, and whoever holds it is served.

    It keeps its parameters too, which torch.compile remembers, and passes them on by position.
    """

    def __init__(self, function: Any) -> None:
        self.original = copy_of(function)
        self.replacement: Callable[..., Any] | None = None
        self.is_on = False
        self.history = History()
        self._function, self._holders = function, 0

    def switch_on(self, undo: ExitStack) -> None:
        with _lock:
            if self.is_on:
                return
            undo.callback(self._switch_off)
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
        key = f"{name_of(function)} at {id(self):x}"  # copies of one file may share a name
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


def swap_of(function: FunctionType, replace: Callable[[CodeSwap], Any]) -> CodeSwap:
    with _lock:
        if function not in _swaps or _swaps[function].is_outdated():
            _swaps[function] = swap = CodeSwap(function)
            swap.replacement = replace(swap)
        return _swaps[function]
