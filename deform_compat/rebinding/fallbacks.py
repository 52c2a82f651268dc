"""Keeps our extension from hiding an edit to the PyTorch form that a layer falls back on.

    try:
        output = MSDeformAttnFunction.apply(value, shapes, starts, locations, weights, step)
    except:
        output = ms_deform_attn_core_pytorch(value, shapes, locations, weights)

This is Mask2Former's layer. Without a build that runs, the last line computes its attention. So if
that function was edited, our extension must fail as theirs would. A layer that chooses by a flag
cannot be sent the other way, and gets a warning.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable, Sequence
from itertools import islice
from types import CodeType, FrameType, FunctionType

from torch import Tensor

from deform_compat.core import torch_state
from deform_compat.process import deformable_code, modules
from deform_compat.process.failures import warn
from deform_compat.process.modules import Namespace
from deform_compat.rebinding.arguments import SPATIAL_SHAPES, CopyCall
from deform_compat.rebinding.outline import PackedOutline, outline_of, packed, unpacked
from deform_compat.rebinding.proof.verdict import Prover
from deform_compat.settings import state

_MOST_FRAMES_TO_THE_LAYER = 20  # torch.compile and decorators add some.


def guarded(forward: FunctionType) -> Callable[..., object]:
    """Makes an autograd function's forward raise wherever an edited fallback must run."""
    body = modules.unwrapped(forward)
    if "ms_deform_attn_forward" not in body.__code__.co_names:
        return forward
    check_fallbacks = _checker_for(body.__globals__)

    def on_our_extension(*values: object, **keywords: object) -> object:
        check_fallbacks(values)
        return forward(*values, **keywords)

    def on_a_real_build(*values: object, **keywords: object) -> object:
        # A build that runs keeps its call. Only the counts show whether it handed this one to us.
        counts_before = _our_call_counts()
        output = forward(*values, **keywords)
        if _our_call_counts() != counts_before:
            check_fallbacks(values)
        return output

    return on_our_extension if deformable_code.calls_ours(body) else on_a_real_build


@torch_state.hidden_from_dynamo
def _our_call_counts() -> dict[str, int]:
    return dict(state.counts)


def _checker_for(namespace: Namespace) -> Callable[[Sequence[object]], None]:
    """Makes a function that checks the copies of attention in these globals against one call."""
    # The code is a part of the key, because a notebook's reload gives a function new code.
    provers: dict[tuple[FunctionType, CodeType], Prover] = {}

    @torch_state.constant_under_dynamo
    def find_edited_copy(outline: PackedOutline) -> tuple[str, str] | None:
        """The name of a copy that is not plain attention, and why it is not."""
        for _, copy in deformable_code.attention_copies(namespace):
            if type(copy) is not FunctionType:
                continue
            original = vars(copy).get("__wrapped__", copy)  # Under fast, the copy is a forwarder.
            key = (original, original.__code__)
            if key not in provers:
                provers[key] = Prover(original)
            verdict = provers[key].verdict_for(unpacked(outline))
            if verdict.form is None:
                return copy.__name__, verdict.reason
        return None

    def check_fallbacks(values: Sequence[object]) -> None:
        call = _call_of_the_fallback(values)
        if call is None:
            return
        with torch_state.untraced():
            edited = find_edited_copy(packed(outline_of(call, defaults={})))
        if edited is not None:
            copy_name, reason = edited
            _send_to_the_fallback(str(namespace.get("__name__")), copy_name, reason)

    return check_fallbacks


def _call_of_the_fallback(values: Sequence[object]) -> CopyCall | None:
    """The call that the layer would make, from the arguments of the autograd function's forward."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < 4:
        return None
    # The levels' starts, which a copy does not take, usually lie between these two pairs.
    value, shapes = tensors[:2]
    locations, weights = tensors[-2:]
    if locations.dim() != 6 or weights.dim() != 5:
        return None
    return CopyCall(value, locations, weights, {SPATIAL_SHAPES: shapes})


@torch_state.hidden_from_dynamo
def _send_to_the_fallback(module_name: str, copy_name: str, reason: str) -> None:
    """Raises if the layer would catch the error and call the copy. Otherwise it warns once."""
    layer_code = _nearest_code_that_uses(copy_name, sys._getframe().f_back)
    if layer_code is None:
        return  # The layer never calls the copy, so the edit changes nothing.
    whole_name = f"{module_name}.{copy_name}"
    notes = state.findings.setdefault(whole_name, set())
    if _uses_in_a_handler(layer_code, copy_name):
        notes.add(f"it runs in place of our extension, since {reason}")
        raise RuntimeError(f"deform_compat leaves this call to {copy_name}, since {reason}")
    note = f"the layer calls our extension and not this, though {reason}"
    if note not in notes:
        notes.add(note)
        warn(f"{whole_name}: {note}. To keep an edit there, make the layer call that function.")


def _nearest_code_that_uses(name: str, innermost: FrameType | None) -> CodeType | None:
    for frame in islice(modules.frames_from(innermost), _MOST_FRAMES_TO_THE_LAYER):
        if name in frame.f_code.co_names:
            return frame.f_code
    return None


@functools.lru_cache
def _uses_in_a_handler(code: CodeType, name: str) -> bool:
    """Whether the name is used in an ``except`` block.

    Before Python 3.11, no instruction marks the start of that block, so its ``try`` counts too.
    """
    is_in_a_handler = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("PUSH_EXC_INFO", "SETUP_FINALLY"):
            is_in_a_handler = True
        elif instruction.opname == "POP_EXCEPT":
            is_in_a_handler = False
        elif is_in_a_handler and instruction.argval == name:
            return True
    return False
