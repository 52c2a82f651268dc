"""Compares a call that we took over with the project's own function, on the same tensors."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType

import torch
from torch import Tensor

from deform_compat.checking import verify
from deform_compat.checking.comparison import compare, crop_grad, mismatch, relative_error
from deform_compat.checking.tolerances import tolerance
from deform_compat.core import differentiation, errors, torch_state
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.backend import Rounding
from deform_compat.operators.base import Call, Crop, Gradients, whole
from deform_compat.operators.calls import converted, kind_of, requiring_grad
from deform_compat.process.modules import name_of
from deform_compat.rebinding import arguments
from deform_compat.rebinding.arguments import CopyCall, Layout
from deform_compat.settings import state

_AS_GRID_SAMPLE = Rounding(positions=True)


@torch_state.hidden_from_dynamo
def check(
    original: FunctionType,
    their_call: CopyCall,
    layout: Layout,
    call: Call,
    output: Tensor,
) -> None:
    """``verify`` checks the first call of each shape, and ``assert_model_matches`` every call.

    ``call`` is ``their_call`` as our operator took it, and ``output`` is what the operator gave.
    """
    assert isinstance(call, AttentionCall)
    with_gradients = torch.is_grad_enabled() and bool(requiring_grad(call))
    key = (original, kind_of(call), with_gradients)
    is_for_verify = state.settings.verify and key not in state.dealt_with
    is_for_observer = state.observer is not None and state.observer.is_checking
    if not is_for_verify and not is_for_observer:
        return
    if not verify.can_be_checked(call):
        return
    with differentiation.transforms_suspended(), differentiation.own_autograd():
        try:
            problem = _problem(original, their_call, layout, call, output, with_gradients)
        except RuntimeError as error:
            lacks_a_kernel = isinstance(error, NotImplementedError)
            if not lacks_a_kernel and not errors.is_out_of_memory(error):
                raise
            problem = None  # Their code cannot run on this device, or needs more memory than ours.
    if problem and state.observer:
        state.observer.note_problem(problem)
    if problem and is_for_verify:
        verify.fail(problem)
    state.dealt_with.add(key)


def _problem(
    original: FunctionType,
    their_call: CopyCall,
    layout: Layout,
    call: AttentionCall,
    output: Tensor,
    with_gradients: bool,
) -> str | None:
    """The two outputs are compared whole. For gradients, the reference stands in for ours."""
    culprit = f"our replacement for {name_of(original)}"
    call = converted(call, Tensor.detach)
    leaves = _converted(their_call, lambda tensor: _as_leaf(tensor, with_gradients))
    their_output = original(**arguments.by_name(leaves))
    if their_output.shape != output.shape:
        ours, theirs = tuple(output.shape), tuple(their_output.shape)
        return f"{culprit} gives the shape {ours}, and it {theirs}"

    allowed = tolerance(call, _AS_GRID_SAMPLE, call.value.dtype)
    outputs_agree = relative_error(output, their_output) <= allowed
    if outputs_agree and not with_gradients:
        return None

    # The reference is slow, so it gets the whole call only if a crop might miss the difference.
    crops = ATTENTION.crops(call) if outputs_agree else whole(call)
    results: Gradients = {"output": their_output.detach()}
    grad = None
    if with_gradients:
        grad = crop_grad(call, crops)
        results.update(_their_gradients(their_output, grad, leaves, layout))
    with torch.no_grad():
        crops = [_without_slopes_at_whole_pixels(crop) for crop in crops]
        return mismatch(culprit, call, compare(call, results, grad, _AS_GRID_SAMPLE, crops))


def _their_gradients(output: Tensor, grad: Tensor, leaves: CopyCall, layout: Layout) -> Gradients:
    torch.autograd.backward(output, grad.to(output.dtype), inputs=arguments.tensors_of(leaves))
    gradients = arguments.arranged(_converted(leaves, _gradient_of), layout)
    return gradients._asdict()


def _converted(call: CopyCall, convert: Callable[[Tensor], Tensor]) -> CopyCall:
    value: Tensor | list[Tensor]
    if isinstance(call.value, Tensor):
        value = convert(call.value)
    else:
        value = [convert(level) for level in call.value]
    return CopyCall(value, convert(call.locations), convert(call.weights), call.others)


def _as_leaf(tensor: Tensor, requires_grad: bool) -> Tensor:
    """A copy in at least float32: ``grid_sample`` would round a half type's locations to pixels."""
    copy = tensor.detach().to(working_dtype(tensor.dtype), copy=True)
    return copy.requires_grad_(requires_grad)


def _gradient_of(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def _without_slopes_at_whole_pixels(crop: Crop) -> Crop:
    """At a whole pixel, ``grid_sample`` may take the slope of the other side.

    With its locations in float64, each such point counts as a kink, whose slope is not compared.
    """
    call = crop.call
    assert isinstance(call, AttentionCall)
    return crop._replace(call=call._replace(locations=call.locations.cpu().double()))
