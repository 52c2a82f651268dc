"""Replacements for PyTorch copies of attention. Any call in doubt goes to the original."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import old_torch, torch_state
from deform_compat.dispatch import functions  # noqa: F401 - it defines the dispatcher operators
from deform_compat.dispatch.path import compute
from deform_compat.dispatch.routing import serves
from deform_compat.export.decomposition import is_forced
from deform_compat.extensions.adapters import Named
from deform_compat.names import BACKENDS
from deform_compat.operators.attention import ATTENTION
from deform_compat.process.import_hook import one_line
from deform_compat.rebinding import arguments, original
from deform_compat.rebinding.arguments import LOCATIONS, WEIGHTS, Form, Outline
from deform_compat.rebinding.proof.verdict import TOO_VARIED, Prover, Verdict
from deform_compat.rebinding.swap import CodeSwap, swap_of
from deform_compat.settings import state

_WITHOUT_ATTENTION = tuple(name for name in BACKENDS if not serves(ATTENTION, name))


@torch_state.hidden_from_dynamo
def rebind(name: str, function: Any, undo: ExitStack) -> None:
    notes = state.findings.setdefault(name, set())
    if type(function) is not FunctionType or function.__closure__:
        notes.add("left: it is not a plain Python function")
    elif (swap := swap_of(function, lambda swap: _replacement(swap, notes))).replacement:
        swap.switch_on(undo)


def _replacement(swap: CodeSwap, notes: set[str]) -> Any:
    theirs, parameters = swap.original, inspect.signature(swap.original).parameters
    names = list(parameters)
    defaults = {name: one.default for name, one in parameters.items()}
    is_positional = all(one.kind == one.POSITIONAL_OR_KEYWORD for one in parameters.values())
    if not is_positional or not set(arguments.REQUIRED) <= set(names):
        notes.add(f"left: its parameters are ({', '.join(names)})")
        return None
    form_of = _prover(theirs, defaults, notes)

    @torch_state.constant_under_dynamo
    def note_left(why: str) -> None:
        notes.add(f"left for some calls: {why}")

    def replacement(*values: Any) -> Any:
        is_traced, given = torch_state.is_dynamo_tracing(), dict(zip(names, values))
        served = swap.is_on
        if served and state.settings.backend in _WITHOUT_ATTENTION:
            note_left(f"`backend={state.settings.backend}` has no attention")
            served = False
        may_be_recomputed = not is_traced and torch_state.has_saved_tensor_hooks()
        if may_be_recomputed:
            served = swap.history.is_served(served)
        if not served:
            return theirs(*values)
        if is_traced and not old_torch.DYNAMO_READS_OUR_CODE:
            note_left("torch.compile before torch 2.6 cannot trace ours")
            return theirs(*values)
        why = _doubt(given)
        form = request = None
        try:
            if not why and (form := form_of(given)):
                request = arguments.read(given, form)
        except (RuntimeError, IndexError, TypeError) as error:
            # The original accepts them, or says why not. Dynamo cannot read an error.
            why = "we would refuse its arguments"
            why += "" if is_traced else f" ({_without_sizes(one_line(error))})"
        if why:
            note_left(why)
        if form is None or request is None:
            return theirs(*values)
        output = compute(request)
        if may_be_recomputed:
            swap.outlast(output)
        if not is_traced and (state.settings.verify or state.observer):
            original.check(theirs, given, form.layout, request.call, output)
        dtype = _dtype(given)
        return output if output.dtype == dtype else output.to(dtype)

    return replacement


def _prover(
    theirs: FunctionType, defaults: Named, notes: set[str]
) -> Callable[[Named], Form | None]:
    """Gives a function from a call to its ``Form``, or to None if theirs is not plain attention."""
    prover = Prover(theirs)
    # Dynamo guards on what it reads through an attribute, and on nothing that a constant holds.
    shelf = SimpleNamespace()

    def verdict_for(outline: tuple[Any, ...]) -> Verdict:
        verdict = prover.verdict_for(outline)
        notes.add(state.TAKEN if verdict.form else _why_left(verdict, Outline(*outline), defaults))
        return verdict

    @torch_state.constant_under_dynamo
    def shelve(outline: tuple[Any, ...]) -> str:
        verdict = verdict_for(outline)
        setattr(shelf, place := f"verdict_{id(verdict)}", verdict)
        return place

    def form_of(given: Named) -> Form | None:
        if not torch_state.is_dynamo_tracing():
            with torch_state.untraced():
                return verdict_for(arguments.outline_of(given, defaults)).form
        verdict: Verdict = getattr(shelf, shelve(arguments.outline_of(given, defaults)))
        for read in verdict.names_read:
            callable(read.again())  # so that the graph is compiled again if the name is rebound
        return verdict.form

    return form_of


def _why_left(verdict: Verdict, outline: Outline, defaults: Named) -> str:
    if verdict is TOO_VARIED:
        return f"left for some calls: {verdict.reason}"
    options = [
        f"`{name}={option!r}`"
        for name, option in outline.options
        if isinstance(option, (str, bool)) and option != defaults[name]
    ]
    calls = f" for calls with {' and '.join(options)}" if options else ""
    return f"left{calls}: {verdict.reason}"


def _doubt(given: Named) -> str | None:
    tensors = arguments.tensors_of(given)
    if not all(isinstance(tensor, Tensor) for tensor in tensors) or len(tensors) < 3:
        return "an argument is not a tensor"
    if given[LOCATIONS].dim() < 5 or given[WEIGHTS].dim() < 4:
        return "its locations or weights have too few axes"
    if torch_state.is_exporting():
        return None if is_forced() else "it is being exported"
    if torch_state.needs_decomposition(tensors):
        return "under torch.func, or a lazy device's modes"
    if not (torch_state.is_dynamo_tracing() or all(map(torch_state.is_ordinary, tensors))):
        return "a tensor is a subclass or has no memory"
    return None


def _without_sizes(message: str) -> str:
    """So that calls of ever-changing sizes share one note."""
    return re.sub(r"\b\d+\b", "N", message)


def _dtype(given: Named) -> torch.dtype:
    """What ``grid_sample`` and a weighted sum would give."""
    value, *_ = arguments.tensors_of(given)
    autocast = torch_state.is_autocast_enabled("cpu" if value.is_cpu else value.device.type)
    other = torch.float32 if autocast else given[WEIGHTS].dtype
    return torch.promote_types(value.dtype, other)
