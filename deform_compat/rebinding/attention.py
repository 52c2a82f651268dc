"""Takes over a PyTorch copy of attention. Any call in doubt goes to the original."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from contextlib import ExitStack
from types import FunctionType
from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core import differentiation, old_torch, tensor_kinds, torch_state
from deform_compat.core.device import device_type_of
from deform_compat.dispatch import functions  # noqa: F401 - it defines the dispatcher operators
from deform_compat.dispatch.export_choices import is_forced, writes_functions
from deform_compat.dispatch.path import compute
from deform_compat.dispatch.request import Request
from deform_compat.dispatch.routing import serves
from deform_compat.names import BACKENDS
from deform_compat.operators.attention import ATTENTION
from deform_compat.process.failures import one_line
from deform_compat.rebinding import arguments, original
from deform_compat.rebinding.arguments import CopyCall, Layout
from deform_compat.rebinding.proof_lookup import form_finder
from deform_compat.rebinding.swap import CodeSwap, swap_of
from deform_compat.settings import state

_BACKENDS_WITHOUT_ATTENTION = tuple(name for name in BACKENDS if not serves(ATTENTION, name))


@torch_state.hidden_from_dynamo
def rebind(name: str, function: object, undo: ExitStack) -> None:
    """``function`` is whatever a module has under one of the names in ``ATTENTION_COPIES``."""
    notes = state.findings.setdefault(name, set())
    if type(function) is not FunctionType or function.__closure__:
        notes.add("left: it is not a plain Python function")
        return
    signature = inspect.signature(function, follow_wrapped=False)
    if not _is_usual(signature):
        notes.add(f"left: its parameters are ({', '.join(signature.parameters)})")
        return
    swap = swap_of(function, lambda swap: _Replacement(name, swap))
    swap.switch_on(undo)


def _is_usual(signature: inspect.Signature) -> bool:
    """The forwarder passes arguments on by position, and the proof passes them by name."""
    parameters = signature.parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    has_the_required = all(name in parameters for name in arguments.REQUIRED)
    return has_the_required and kinds == {inspect.Parameter.POSITIONAL_OR_KEYWORD}


class _Accepted(NamedTuple):
    """A call that our operator will compute."""

    theirs: CopyCall
    layout: Layout
    request: Request


class _Replacement:
    """Gets the calls of one copy of attention.

    torch.compile traces each call. This is a callable object, because Dynamo in torch 2.1 cannot
    call a bound method that another object holds.
    """

    def __init__(self, name: str, swap: CodeSwap) -> None:
        self._name = name
        self._swap = swap
        self._parameters = list(inspect.signature(swap.original).parameters)
        self._form_of = form_finder(swap.original, state.findings[name])

    def __call__(self, *values: object) -> object:
        is_traced = torch_state.is_dynamo_tracing()
        may_be_recomputed = not is_traced and differentiation.has_saved_tensor_hooks()
        is_wanted = self._is_wanted()
        if may_be_recomputed:
            is_wanted = self._swap.history.decide(is_wanted)
        accepted = self._accept(values) if is_wanted else None
        if accepted is None:
            return self._swap.original(*values)

        output = compute(accepted.request)
        if may_be_recomputed:
            self._swap.hold_for_graph_of(output)
        if not is_traced and (state.settings.verify or state.observer):
            our_call = accepted.request.call
            original.check(self._swap.original, accepted.theirs, accepted.layout, our_call, output)
        return _in_their_dtype(output, accepted.theirs)

    def _is_wanted(self) -> bool:
        """Whether the settings ask for our operator."""
        if not self._swap.is_on:
            return False
        if state.settings.backend in _BACKENDS_WITHOUT_ATTENTION:
            _note_left(self._name, f"`backend={state.settings.backend}` has no attention")
            return False
        return True

    def _accept(self, values: Sequence[object]) -> _Accepted | None:
        """Gives None for a call that the original must keep, and notes why for the report."""
        is_traced = torch_state.is_dynamo_tracing()
        if is_traced and not old_torch.DYNAMO_READS_OUR_CODE:
            _note_left(self._name, "torch.compile before torch 2.6 cannot trace ours")
            return None
        call = arguments.sorted_out(dict(zip(self._parameters, values)))
        if call is None:
            _note_left(self._name, "an argument is not a tensor")
            return None
        doubt = _doubt_about(call)
        if doubt is not None:
            _note_left(self._name, doubt)
            return None
        try:
            form = self._form_of(call)
            if form is None:
                return None
            return _Accepted(call, form.layout, arguments.request_for(call, form))
        except (RuntimeError, IndexError, TypeError) as error:
            # The original either accepts these arguments, or raises an error of its own.
            why = "we would refuse its arguments"
            if not is_traced:  # Dynamo cannot read an error.
                why += f" ({_without_numbers(one_line(error))})"
            _note_left(self._name, why)
            return None


@torch_state.constant_under_dynamo
def _note_left(name: str, why: str) -> None:
    """Dynamo runs this once, as it compiles, and leaves it out of the graph."""
    state.findings.setdefault(name, set()).add(f"left for some calls: {why}")


def _doubt_about(call: CopyCall) -> str | None:
    """Why the original must keep this call, even if it is plain attention."""
    tensors = arguments.tensors_of(call)
    if call.locations.dim() < 5 or call.weights.dim() < 4:
        return "its locations or weights have too few axes"
    if torch_state.is_exporting():
        return None if is_forced() or writes_functions() else "it is being exported"
    if differentiation.needs_decomposition(tensors):
        return "under torch.func, or a lazy device's modes"
    if torch_state.is_dynamo_tracing():  # Dynamo cannot ask about a tensor's memory.
        return None
    if not all(tensor_kinds.is_ordinary(tensor) for tensor in tensors):
        return "a tensor is a subclass or has no memory"
    return None


def _without_numbers(message: str) -> str:
    """Calls whose sizes keep changing then share one note."""
    return re.sub(r"\b\d+\b", "N", message)


def _in_their_dtype(output: Tensor, call: CopyCall) -> Tensor:
    """Their dtype is that of ``grid_sample``'s result times the weights."""
    value = arguments.parts_of_value(call)[0]
    if torch_state.is_autocast_enabled(device_type_of(value)):
        dtype = torch.promote_types(value.dtype, torch.float32)
    else:
        dtype = torch.promote_types(value.dtype, call.weights.dtype)
    return output if output.dtype == dtype else output.to(dtype)
