"""Autograd over any back end. First-order gradients are its own; higher orders are portable's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.backend import Backend
from deform_compat.core.calls import Call, ConvCall, Tensors
from deform_compat.core.torch_state import autocast_off, hidden_from_dynamo, is_batched, is_plain
from deform_compat.dispatch.kernels import is_empty, run_backward, run_forward
from deform_compat.dispatch.routing import choose, load_backend
from deform_compat.native.conv import NativeConv
from deform_compat.portable.differentiable import differentiable_form


class _Plan(NamedTuple):
    """All that the backward needs, since it may run on another thread or after ``unpatch()``."""

    backend: Backend[Any]
    forced: str | None
    empty_call: Call  # tensors go through save_for_backward, so that hooks and checks see them


def forward_with_autograd(backend: Backend[Any], call: Call, forced: str | None) -> Tensor:
    plan = _Plan(backend, forced, call.with_tensors([None] * len(call.tensors)))
    output: Tensor = _Forward.apply(plan, *call.tensors)
    return output


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *tensors: Tensor | None) -> Tensor:
        output, kept = run_forward(plan.backend, plan.empty_call.with_tensors(tensors), keep=True)
        ctx.plan = plan
        ctx.save_for_backward(kept, *tensors)
        return output

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Tensors:  # type: ignore[override]
        plan, wanted = ctx.plan, ctx.needs_input_grad[1:]
        kept, *tensors = ctx.saved_tensors
        call = plan.empty_call.with_tensors(tensors)
        if is_batched(grad) or not is_plain(grad.resolve_neg()):
            return (None, *_wrapped_gradients(plan, call, grad, wanted))
        if plan.backend.reasons(call):  # deterministic mode was switched on since the forward
            backend = load_backend(call.operator, choose(call, plan.forced).backend)
            plan, kept = plan._replace(backend=backend), None
        if torch.is_grad_enabled():
            return (None, *_Backward.apply(plan, wanted, kept, grad, *tensors))
        return (None, *run_backward(plan.backend, call, grad, wanted, kept))


class _Backward(torch.autograd.Function):
    """Under ``create_graph=True``: the back end's own gradients, made differentiable."""

    @staticmethod
    def forward(
        ctx: Any,
        plan: _Plan,
        wanted: Sequence[bool],
        kept: Tensor | None,
        grad: Tensor,
        *tensors: Tensor | None,
    ) -> Tensors:
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, *tensors)
        return run_backward(plan.backend, plan.empty_call.with_tensors(tensors), grad, wanted, kept)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Tensors:
        keep_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            grad, *tensors = sources = _aliases(ctx.saved_tensors)
            call = ctx.plan.empty_call.with_tensors(tensors)
            used = [cotangent is not None for cotangent in cotangents]
            first_order = _traced_gradients(ctx.plan, call, grad, used, keep_graph=True)
        wanted = ctx.needs_input_grad[3:]
        return (None, None, None, *_pull_back(first_order, cotangents, sources, wanted, keep_graph))


def _wrapped_gradients(plan: _Plan, call: Call, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
    """For a batched or subclassed gradient, which no back end's kernel can read."""
    keep_graph, backend = torch.is_grad_enabled(), plan.backend
    as_stock = not (keep_graph or call.zero_edge or is_empty(call))
    if as_stock and isinstance(backend, NativeConv) and isinstance(call, ConvCall):
        with autocast_off():
            found = backend.batched_backward(call, grad)
        return tuple(gradient if want else None for gradient, want in zip(found, wanted))
    return _traced_gradients(plan, call, grad, wanted, keep_graph)


def _aliases(tensors: Sequence[Tensor | None]) -> list[Any]:
    """Partial derivatives need their own graph nodes: the offset is often made from the input."""
    return [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]


def _traced_gradients(
    plan: _Plan, call: Call, grad: Tensor, wanted: Sequence[bool], keep_graph: bool
) -> Tensors:
    with torch.enable_grad(), autocast_off():
        sources = _aliases(call.tensors)
        call = call._replace(zero_edge=plan.backend.zero_edge(call))
        output = differentiable_form(call.with_tensors(sources))
    return _pull_back([output], [grad], sources, wanted, keep_graph)


def _pull_back(
    outputs: Sequence[Tensor | None],
    cotangents: Sequence[Tensor | None],
    sources: Sequence[Any],
    wanted: Sequence[bool],
    keep_graph: bool,
) -> Tensors:
    pairs = [
        (output, cotangent)
        for output, cotangent in zip(outputs, cotangents)
        if output is not None and cotangent is not None and output.requires_grad
    ]
    if not pairs or not any(wanted):
        return (None,) * len(sources)
    with autocast_off():
        found = iter(
            torch.autograd.grad(
                [output for output, _ in pairs],
                [source for source, want in zip(sources, wanted) if want],
                [cotangent for _, cotangent in pairs],
                create_graph=keep_graph,
                allow_unused=True,
            )
        )
    return tuple(next(found) if want else None for want in wanted)
