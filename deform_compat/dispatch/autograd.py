"""One autograd function over any back end.

The back end that ran the forward runs the backward too. ``_gradients`` has the exceptions.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deform_compat.core import differentiation, tensor_kinds
from deform_compat.core.torch_state import hidden_from_dynamo
from deform_compat.dispatch.gradient_layout import all_laid_out
from deform_compat.dispatch.graphs import RECORDER
from deform_compat.dispatch.higher_derivatives import (
    batched_gradients,
    differentiable_gradients,
    is_beyond_kernels,
)
from deform_compat.dispatch.reporting import run_reported_backward
from deform_compat.dispatch.routing import backend_for, choose
from deform_compat.native import interop
from deform_compat.native.torchvision_op import Operands
from deform_compat.operators.backend import AnyBackend, Kept, run_forward
from deform_compat.operators.base import Call, Gradients, Tensors, Wanted
from deform_compat.operators.calls import without_tensors
from deform_compat.operators.conv.call import ConvCall

_FOR_BACKEND_FORCED_AND_CALL = (None, None, None)  # The gradients of the first three arguments.


class Deformable(torch.autograd.Function):
    """It keeps all that the backward needs, which may run on another thread or after unpatch()."""

    @staticmethod
    def forward(
        ctx: Any, backend: AnyBackend, forced: str | None, call: Call, *tensors: Tensor | None
    ) -> Tensor:
        """``tensors`` repeats the call's, since autograd does not look inside a record."""
        output, kept = run_forward(backend, call, keep=True)
        if kept and differentiation.has_saved_tensor_hooks():
            kept = ()  # A checkpoint may be recomputed on a path that does not have them.
        ctx.backend = backend
        ctx.forced = forced
        _save(ctx, call, tensors, kept)
        return output

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Tensors:  # type: ignore[override]
        call, kept = _restore(ctx)
        needed = ctx.needs_input_grad[len(_FOR_BACKEND_FORCED_AND_CALL) :]
        wanted = [name for name, is_needed in zip(call.operator.names, needed) if is_needed]
        found = _gradients(ctx.backend, ctx.forced, call, grad, wanted, kept)
        return *_FOR_BACKEND_FORCED_AND_CALL, *all_laid_out(call, found)


def _save(ctx: Any, call: Call, tensors: Tensors, kept: Kept) -> None:
    """Tensors go through ``save_for_backward``, so that autograd's hooks and checks see them."""
    ctx.outline = without_tensors(call)
    ctx.is_absent = [tensor is None for tensor in tensors]
    if isinstance(call, ConvCall) and interop.is_torchvisions(call.operator):
        tensors = interop.saved(call)  # In its order, with dummies for those that are absent.
    ctx.save_for_backward(*tensors, *kept)


def _restore(ctx: Any) -> tuple[Call, Kept]:
    """The reverse of ``_save``."""
    saved = ctx.saved_tensors
    count = len(ctx.is_absent)
    tensors = saved[:count]
    kept = saved[count:]
    if interop.is_torchvisions(ctx.outline.operator):
        tensors = Operands(*tensors).in_call_order()
    real = [None if is_absent else tensor for tensor, is_absent in zip(tensors, ctx.is_absent)]
    return ctx.outline.with_tensors(real), kept


def _gradients(
    backend: AnyBackend, forced: str | None, call: Call, grad: Tensor, wanted: Wanted, kept: Kept
) -> Gradients:
    """From the forward's back end, unless something has changed since that rules it out."""
    if is_beyond_kernels(grad):
        return batched_gradients(backend, call, grad, wanted)
    if not tensor_kinds.is_ordinary_eager((grad, *call.tensors)):
        backend = RECORDER
        kept = ()
    elif torch.are_deterministic_algorithms_enabled() and backend.reasons(call):
        # That mode was switched on after the forward.
        backend = backend_for(choose(call, forced).backend, call, forced)
        kept = ()
    if torch.is_grad_enabled():  # In a backward, that means create_graph=True.
        return differentiable_gradients(backend, call, grad, wanted, kept)
    return run_reported_backward(backend, call, grad, wanted, kept)
