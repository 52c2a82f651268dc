"""Finds the proof for each call of a copy of attention, eagerly or under torch.compile."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType, SimpleNamespace

from deform_compat.core import torch_state
from deform_compat.rebinding.arguments import CopyCall, Form
from deform_compat.rebinding.outline import Outline, PackedOutline, outline_of, packed, unpacked
from deform_compat.rebinding.proof.verdict import TOO_VARIED, Prover, Verdict
from deform_compat.settings import state


def form_finder(function: FunctionType, notes: set[str]) -> Callable[[CopyCall], Form | None]:
    """Makes a function that gives the form of a call, or None if that call is not plain attention.

    Each verdict is added to ``notes``, for the report.
    """
    prover = Prover(function)
    parameters = inspect.signature(function).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}

    def verdict_for(outline: Outline) -> Verdict:
        verdict = prover.verdict_for(outline)
        if verdict.form is None:
            notes.add(_why_left(verdict, outline, defaults))
        else:
            notes.add(state.TAKEN)
        return verdict

    # Dynamo cannot trace a proof, so it calls ``shelve`` and takes the result for a constant. But a
    # graph must be compiled again if a name that the proof read is rebound, and Dynamo puts no
    # guard on anything inside a constant. It does guard what it reads through an attribute. So the
    # verdict is put on a shelf, and the constant is only the name of its attribute there.
    shelf = SimpleNamespace()

    @torch_state.constant_under_dynamo
    def shelve(outline: PackedOutline) -> str:
        verdict = verdict_for(unpacked(outline))
        attribute = f"verdict_{id(verdict)}"
        setattr(shelf, attribute, verdict)
        return attribute

    def form_of(call: CopyCall) -> Form | None:
        if not torch_state.is_dynamo_tracing():
            with torch_state.untraced():
                return verdict_for(outline_of(call, defaults)).form
        attribute = shelve(packed(outline_of(call, defaults)))
        verdict: Verdict = getattr(shelf, attribute)
        for read in verdict.names_read:
            callable(read.again())  # Dynamo guards a value only once something has looked at it.
        return verdict.form

    return form_of


def _why_left(verdict: Verdict, outline: Outline, defaults: Mapping[str, object]) -> str:
    if verdict is TOO_VARIED:
        return f"left for some calls: {verdict.reason}"
    unusual_options = [
        f"`{option.name}={option.value!r}`"
        for option in outline.options
        if isinstance(option.value, (str, bool)) and option.value != defaults[option.name]
    ]
    if unusual_options:
        return f"left for calls with {' and '.join(unusual_options)}: {verdict.reason}"
    return f"left: {verdict.reason}"
