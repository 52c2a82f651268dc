"""Compares a call that we took over with the project's own function, on the same tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType

import torch
from torch import Tensor

from deform_compat.checking import verify
from deform_compat.checking.comparison import compare, crop_grad, mismatch, relative_error
from deform_compat.checking.tolerances import tolerance
from deform_compat.core import torch_state
from deform_compat.core.dtypes import working_dtype
from deform_compat.extensions.adapters import Named
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.backend import Rounding
from deform_compat.operators.base import Crop, Gradients, converted, requiring_grad, whole
from deform_compat.process.modules import name_of
from deform_compat.rebinding import arguments
from deform_compat.rebinding.arguments import LOCATIONS, VALUE, WEIGHTS
from deform_compat.settings import state

_AS_GRID_SAMPLE = Rounding(positions=True)


@torch_state.hidden_from_dynamo
def check(
    original: FunctionType, given: Named, layout: str, call: AttentionCall, output: Tensor
) -> None:
    """For ``verify``, the first call of each shape. For ``assert_model_matches``, every call."""
    with_gradients = torch.is_grad_enabled() and bool(requiring_grad(call))
    key = (original, str(converted(call, lambda t: (t.shape, t.dtype, t.device))), with_gradients)
    is_verified = state.settings.verify and key not in state.dealt_with
    if not (is_verified or (state.observer and state.observer.is_checking)):
        return
    if not verify.can_be_checked(call):
        return
    with torch_state.transforms_suspended(), torch_state.private_autograd():
        try:
            problem = _problem(original, given, layout, call, output, with_gradients)
        except RuntimeError as error:
            lacks_a_kernel = isinstance(error, NotImplementedError)
            if not lacks_a_kernel and not torch_state.is_out_of_memory(error):
                raise
            problem = None  # theirs cannot run on this device, or needs more memory than ours
    if problem and state.observer:
        state.observer.note_problem(problem)
    if problem and is_verified:
        verify.fail(problem)
    state.dealt_with.add(key)


def _problem(
    original: FunctionType,
    given: Named,
    layout: str,
    call: AttentionCall,
    output: Tensor,
    with_gradients: bool,
) -> str | None:
    """The two outputs are compared whole. For the rest, the reference stands in for ours."""
    culprit = f"our replacement for {name_of(original)}"
    call = converted(call, Tensor.detach)
    leaves = {**given, **_mapped(given, lambda tensor: _leaf(tensor, with_gradients))}
    theirs = original(**leaves)
    if theirs.shape != output.shape:
        return f"{culprit} gives the shape {tuple(output.shape)}, and it {tuple(theirs.shape)}"
    allowed = tolerance(call, _AS_GRID_SAMPLE, call.value.dtype)
    is_close = relative_error(output, theirs) <= allowed
    if is_close and not with_gradients:
        return None
    crops: Sequence[Crop] = ATTENTION.crops(call) if is_close else whole(call)
    results: Gradients = {"output": theirs.detach()}
    grad = crop_grad(call, crops) if with_gradients else None
    if grad is not None:
        torch.autograd.backward(theirs, grad.to(theirs.dtype), inputs=arguments.tensors_of(leaves))
        gradients = arguments.arranged(_mapped(leaves, _gradient), layout)
        results.update(zip(("value", "locations", "weights"), gradients))
    with torch.no_grad():
        crops = [crop._replace(call=_without_slopes_at_whole_pixels(crop.call)) for crop in crops]
        return mismatch(culprit, call, compare(call, results, grad, _AS_GRID_SAMPLE, crops))


def _mapped(given: Named, convert: Callable[[Tensor], Tensor]) -> Named:
    value = given[VALUE]
    return {
        VALUE: convert(value) if isinstance(value, Tensor) else [convert(one) for one in value],
        LOCATIONS: convert(given[LOCATIONS]),
        WEIGHTS: convert(given[WEIGHTS]),
    }


def _leaf(tensor: Tensor, requires_grad: bool) -> Tensor:
    """In at least float32, since ``grid_sample`` would round a half type's locations to pixels."""
    return tensor.detach().to(working_dtype(tensor.dtype), copy=True).requires_grad_(requires_grad)


def _gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def _without_slopes_at_whole_pixels(call: AttentionCall) -> AttentionCall:
    """There ``grid_sample`` may take the other side's. In float64 they all count as kinks."""
    return call._replace(locations=call.locations.cpu().double())
