"""Sends the calls of someone's function to our replacement, by swapping its code object.

The function stays the same object. So it pickles as before, and the swap reaches every module and
layer that already holds the function.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FunctionType

from torch import Tensor

from deform_compat.core.torch_state import is_dynamo_tracing
from deform_compat.process.locks import Lock
from deform_compat.process.modules import code_inside, copy_of, name_of
from deform_compat.rebinding.checkpoints import History

# The new code. It has the function's own parameters, because torch.compile remembers those.
# cloudpickle sends a script's function by value, to a process that may not have this package. So
# the forwarder imports nothing of ours, and carries the original's code as its inner function.
_FORWARDER = """
def forwarder({parameters}):
    import sys as deform_compat_sys
    def deform_compat_original(): "Its code is replaced by theirs."
    if {module!r} not in deform_compat_sys.modules:
        return deform_compat_original({parameters})
    deform_compat_swap = deform_compat_sys.modules[{module!r}]
    return deform_compat_swap.forward({key!r}, deform_compat_original, {parameters})
"""

# A replacement takes all of the function's arguments, by position.
MakeReplacement = Callable[["CodeSwap"], Callable[..., object]]

_lock = Lock()
# Nothing is removed from these. A replacement keeps its proofs for the next patch(), and a call
# that began just before the undo must still find its swap.
_swaps_by_function: dict[FunctionType, CodeSwap] = {}
_swaps_by_key: dict[str, CodeSwap] = {}


class CodeSwap:
    """The forwarder of one function.

    It is in place while it has a holder: the patch, or a graph that a checkpoint may recompute.
    """

    def __init__(self, function: FunctionType, make_replacement: MakeReplacement) -> None:
        self.original = copy_of(function)
        self.is_on = False
        self.history = History()
        self._function = function
        self._forwarder: CodeType | None = None
        self._holders = 0
        self.replacement = make_replacement(self)

    def switch_on(self, undo: ExitStack) -> None:
        with _lock:
            if self.is_on:
                return
            undo.callback(self._switch_off)
            self.is_on = True
            self.history.record(is_ours=True)
            self._holders += 1
            if self._holders == 1:
                self._install_forwarder()

    def is_outdated(self) -> bool:
        """Whether someone else has given the function new code, as a notebook's reload does."""
        code = self._function.__code__
        return code is not self.original.__code__ and code is not self._forwarder

    def hold_for_graph_of(self, output: Tensor) -> None:
        """Keeps the forwarder in place until the graph of this result is freed."""
        if output.grad_fn is None:
            return
        token = _Token()
        output.grad_fn.metadata["deform_compat"] = token  # type: ignore[index]
        with _lock:
            self._holders += 1
        weakref.finalize(token, self._release)

    def _switch_off(self) -> None:
        self.is_on = False
        self.history.record(is_ours=False)
        self._release()

    def _release(self) -> None:
        with _lock:
            self._holders -= 1
            if self._holders == 0:
                self._remove_forwarder()

    def _install_forwarder(self) -> None:
        # Two copies of one file give their functions the same name, so the key needs the id too.
        key = f"{name_of(self._function)} at {id(self):x}"
        _swaps_by_key[key] = self
        vars(self._function)["__wrapped__"] = self.original  # inspect and TorchScript follow this.
        self._forwarder = _forwarder_code(self.original, key)
        self._function.__code__ = self._forwarder

    def _remove_forwarder(self) -> None:
        self.history = History()
        if self._function.__code__ is self._forwarder:  # Any newer code of theirs must stay.
            self._function.__code__ = self.original.__code__
        vars(self._function).pop("__wrapped__", None)


class _Token:
    """An autograd node holds one of these, whose finalizer then tells us that the node is gone."""


def swap_of(function: FunctionType, make_replacement: MakeReplacement) -> CodeSwap:
    """The function's swap, which is made the first time and again whenever its code has changed."""
    with _lock:
        swap = _swaps_by_function.get(function)
        if swap is None or swap.is_outdated():
            swap = CodeSwap(function, make_replacement)
            _swaps_by_function[function] = swap
        return swap


def forward(key: str, original: FunctionType, *values: object) -> object:
    """Each forwarder calls this. ``original`` is their code, with the forwarder's globals.

    A function that was pickled by value has globals of its own, and no proof has seen those.
    """
    if key not in _swaps_by_key:  # The function came from another process.
        return original(*values)
    swap = _swaps_by_key[key]
    # Under Dynamo, the comparison of the globals is false even where they are the same.
    if is_dynamo_tracing() or original.__globals__ is swap.original.__globals__:
        return swap.replacement(*values)
    return original(*values)


def _forwarder_code(original: FunctionType, key: str) -> CodeType:
    parameters = ", ".join(inspect.signature(original).parameters)
    source = _FORWARDER.format(parameters=parameters, module=__name__, key=key)
    (code,) = code_inside(compile(source, f"<deform_compat's {key}>", "exec"))
    # The only code among its constants is that of the inner function.
    constants = [
        original.__code__ if type(constant) is CodeType else constant for constant in code.co_consts
    ]
    return code.replace(co_name=original.__name__, co_consts=tuple(constants))
