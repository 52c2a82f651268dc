"""Makes every name for another package's function lead to ours, until the undo."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor

from deform_compat.core.torch_state import is_dynamo_tracing
from deform_compat.process.locks import Lock
from deform_compat.process.modules import code_inside, copy_of, name_of
from deform_compat.rebinding.checkpoints import History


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
        self._forwarder: CodeType | None = None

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
        code = self._function.__code__
        return code is not self.original.__code__ and code is not self._forwarder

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
            if self._holders:
                return
            function, self.history = self._function, History()
            if function.__code__ is self._forwarder:  # newer code of theirs must stay
                function.__code__ = self.original.__code__
            vars(function).pop("__wrapped__", None)

    def _forward(self) -> None:
        function = self._function
        key = f"{name_of(function)} at {id(self):x}"  # copies of one file may share a name
        _by_key[key] = self  # it outlasts the undo, for a call that has just begun
        function.__wrapped__ = self.original  # for inspect and TorchScript
        function.__code__ = self._forwarder = _forwarder(self.original, key)


# cloudpickle sends a script's function by value, to a process that may not have this package. So
# the forwarder holds the original's code too, and imports nothing of ours.
_FORWARDER = """
def forwarder({parameters}):
    import sys as deform_compat_sys
    def deform_compat_original(): "Its code is replaced by theirs."
    if {module!r} not in deform_compat_sys.modules:
        return deform_compat_original({parameters})
    deform_compat_swap = deform_compat_sys.modules[{module!r}]
    return deform_compat_swap.forward({key!r}, deform_compat_original, {parameters})
"""


def _forwarder(original: FunctionType, key: str) -> CodeType:
    parameters = ", ".join(inspect.signature(original).parameters)
    source = _FORWARDER.format(parameters=parameters, module=__name__, key=key)
    (code,) = code_inside(compile(source, f"<deform_compat's {key}>", "exec"))
    constants = [original.__code__ if type(one) is CodeType else one for one in code.co_consts]
    return code.replace(co_name=original.__name__, co_consts=tuple(constants))


def forward(key: str, original: FunctionType, *values: Any) -> Any:
    """A function that came by value has globals of its own, of which we know nothing."""
    if key not in _by_key:
        return original(*values)
    swap: Any = _by_key[key]
    if is_dynamo_tracing() or original.__globals__ is swap.original.__globals__:
        return swap.replacement(*values)
    return original(*values)


_by_key: dict[str, CodeSwap] = {}
_lock = Lock()
_swaps: dict[object, CodeSwap] = {}  # for the life of the process, with what they have found out


def swap_of(function: FunctionType, replace: Callable[[CodeSwap], Any]) -> CodeSwap:
    with _lock:
        if function not in _swaps or _swaps[function].is_outdated():
            _swaps[function] = swap = CodeSwap(function)
            swap.replacement = replace(swap)
        return _swaps[function]
