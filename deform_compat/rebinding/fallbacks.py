"""Keeps our extension from hiding an edit to the PyTorch form that a layer falls back on.

    try:
        output = MSDeformAttnFunction.apply(value, shapes, starts, locations, weights, step)
    except:
        output = ms_deform_attn_core_pytorch(value, shapes, locations, weights)

This is Mask2Former's layer. Without a build that runs, the second line computes its attention. So
if that function was edited, our extension must fail as theirs would. A layer that chooses by a flag
cannot be sent the other way, and gets a warning.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable, Sequence
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor

from deform_compat.core import torch_state
from deform_compat.process import modules
from deform_compat.process.import_hook import warn
from deform_compat.rebinding import arguments
from deform_compat.rebinding.arguments import LOCATIONS, VALUE, WEIGHTS
from deform_compat.rebinding.proof.verdict import Prover
from deform_compat.settings import state

_FRAMES_TO_THE_LAYER = 20  # torch.compile and decorators add some


def guarded(forward: FunctionType) -> Callable[..., Any]:
    """An autograd function's forward, which raises where an edited fallback must run."""
    inside = modules.unwrapped(forward)
    if "ms_deform_attn_forward" not in inside.__code__.co_names:
        return forward
    check = _check_for(inside.__globals__)

    def on_our_extension(*values: Any, **keywords: Any) -> Any:
        check(values)
        return forward(*values, **keywords)

    def on_a_real_build(*values: Any, **keywords: Any) -> Any:
        """Only the call itself shows whether the build refuses it."""
        before = _calls_so_far()
        output = forward(*values, **keywords)
        if _calls_so_far() != before:
            check(values)
        return output

    return on_our_extension if modules.calls_ours(inside) else on_a_real_build


@torch_state.hidden_from_dynamo
def _calls_so_far() -> dict[str, int]:
    return dict(state.counts)


def _check_for(namespace: dict[str, Any]) -> Callable[[Sequence[Any]], None]:
    provers: dict[tuple[FunctionType, CodeType], Prover] = {}

    @torch_state.constant_under_dynamo
    def edited_copy(outline: tuple[Any, ...]) -> tuple[str, str] | None:
        """Its name, and why it is not plain attention."""
        for _, copy in modules.attention_copies(namespace):
            if type(copy) is FunctionType:
                theirs = vars(copy).get("__wrapped__", copy)  # under fast, that is the original
                if (key := (theirs, theirs.__code__)) not in provers:
                    provers[key] = Prover(theirs)
                verdict = provers[key].verdict_for(outline)
                if not verdict.form:
                    return copy.__name__, verdict.reason
        return None

    def check(values: Sequence[Any]) -> None:
        given = _as_a_copy_takes_them(values)
        if given is None:
            return
        with torch_state.untraced():
            edited = edited_copy(arguments.outline_of(given, {}))
        if edited:
            _send_to_the_fallback(str(namespace.get("__name__")), *edited)

    return check


def _as_a_copy_takes_them(values: Sequence[Any]) -> dict[str, Any] | None:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < 4:
        return None
    value, shapes, *_, locations, weights = tensors
    if (locations.dim(), weights.dim()) != (6, 5):
        return None
    return {VALUE: value, "value_spatial_shapes": shapes, LOCATIONS: locations, WEIGHTS: weights}


@torch_state.hidden_from_dynamo
def _send_to_the_fallback(module: str, copy: str, reason: str) -> None:
    nearby = islice(modules.frames_from(sys._getframe().f_back), _FRAMES_TO_THE_LAYER)
    layer = next((frame.f_code for frame in nearby if copy in frame.f_code.co_names), None)
    if layer is None:
        return  # the layer never calls it
    notes = state.findings.setdefault(f"{module}.{copy}", set())
    if _calls_in_a_handler(layer, copy):
        notes.add(f"it runs in place of our extension, since {reason}")
        raise RuntimeError(f"deform_compat leaves this call to {copy}, since {reason}")
    if (note := f"the layer calls our extension and not this, though {reason}") not in notes:
        notes.add(note)
        warn(f"{module}.{copy}: {note}. To keep an edit there, make the layer call that function.")


@functools.lru_cache
def _calls_in_a_handler(code: CodeType, name: str) -> bool:
    """Whether the name comes between the start of a ``try`` or its handler, and a handler's end."""
    is_inside = False
    for step in dis.get_instructions(code):
        if step.opname in ("PUSH_EXC_INFO", "SETUP_FINALLY", "POP_EXCEPT"):
            is_inside = step.opname != "POP_EXCEPT"
        elif is_inside and step.argval == name:
            return True
    return False
