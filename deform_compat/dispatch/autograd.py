"""Autograd over any back end. First-order gradients are its own, higher ones the plain form's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import torch_state
from deform_compat.core.private import autocast_off, below_autograd
from deform_compat.core.torch_state import hidden_from_dynamo
from deform_compat.dispatch import reporting
from deform_compat.dispatch.gradient_layout import all_laid_out
from deform_compat.dispatch.routing import Route, backend_for, choose
from deform_compat.operators.backend import Backend, run_backward, run_forward
from deform_compat.operators.base import Call, Tensors
from deform_compat.startup import state


class _Recorder(Backend[Any]):
    """Stands for the back end while a subclass, a mode or a compiler must see the call.

    It calls the dispatcher operator, whose kernel then routes it.
    """

    def forward(self, call: Call) -> Tensor:
        with below_autograd():
            return call.operator.recorded(call)

    def backward(self, call: Call, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
        with below_autograd():
            return call.operator.recorded_backward(call, grad, wanted)


RECORDER = _Recorder()


def reported_backward(
    backend: Backend[Any],
    call: Call,
    grad: Tensor,
    wanted: Sequence[bool],
    kept: Tensor | None,
    route: Route | None = None,
) -> Tensors:
    """The recorder's call comes back here once it has been routed."""
    reported = state.reporting and backend is not RECORDER
    stop = reported and reporting.start(call, backend.name, route, backward=True)
    found = run_backward(backend, call, grad, wanted, kept)
    if stop:
        stop()
    return found


class Deformable(torch.autograd.Function):
    """Keeps all that the backward needs, since it may run on another thread or after unpatch()."""

    @staticmethod
    def forward(
        ctx: Any, backend: Backend[Any], forced: str | None, call: Call, *tensors: Any
    ) -> Tensor:
        output, kept = run_forward(backend, call, keep=True)
        if kept is not None and torch_state.has_saved_tensor_hooks():
            kept = None  # a checkpoint may be recomputed on a path that does not have it
        ctx.backend, ctx.forced = backend, forced
        # Tensors go through save_for_backward, so that hooks and checks see them.
        ctx.outline = call.with_tensors([None if tensor is None else True for tensor in tensors])
        ctx.save_for_backward(kept, *call.operator.to_saved(call))
        return output

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Tensors:  # type: ignore[override]
        backend, outline, wanted = ctx.backend, ctx.outline, ctx.needs_input_grad[3:]
        kept, *saved = ctx.saved_tensors
        tensors = [there and t for there, t in zip(outline, outline.operator.from_saved(saved))]
        call = outline.with_tensors(tensors)
        if torch_state.is_batched(grad):
            return (
                None,
                None,
                None,
                *all_laid_out(call, wrapped_gradients(backend, call, grad, wanted)),
            )
        if not torch_state.is_plain_eager((grad, *tensors)):
            backend, kept = RECORDER, None
        elif backend.reasons(call):  # deterministic mode was switched on since the forward
            backend, kept = backend_for(choose(call, ctx.forced).backend, call, ctx.forced), None
        if torch.is_grad_enabled():
            found = _Gradients.apply((backend, outline, wanted, kept), grad, *tensors)
        else:
            found = reported_backward(backend, call, grad, wanted, kept)
        return (None, None, None, *all_laid_out(call, found))


# For plain tensors, without the checks for torch.func, which are felt in a tiny call.
apply_to_plain: Any = super(torch.autograd.Function, Deformable).apply  # type: ignore[misc]


class _Gradients(torch.autograd.Function):
    """Under ``create_graph=True``: the back end's own gradients, made differentiable."""

    @staticmethod
    def forward(ctx: Any, plan: tuple[Any, ...], grad: Tensor, *tensors: Any) -> Tensors:
        backend, outline, wanted, kept = plan
        ctx.backend, ctx.outline = backend, outline
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, *tensors)
        return reported_backward(backend, outline.with_tensors(tensors), grad, wanted, kept)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Tensors:
        keep_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            grad, *tensors = sources = aliases(ctx.saved_tensors)
            call = ctx.backend.declared(ctx.outline.with_tensors(tensors))
            used = [cotangent is not None for cotangent in cotangents]
            first_order = _traced_gradients(call, grad, used, keep_graph=True)
        wanted = ctx.needs_input_grad[1:]
        of_grad, *found = _pull_back(first_order, cotangents, sources, wanted, keep_graph)
        return (None, of_grad, *all_laid_out(call, found))


def wrapped_gradients(
    backend: Backend[Any], call: Call, grad: Tensor, wanted: Sequence[bool]
) -> Tensors:
    """For a batched gradient, which no kernel can read."""
    keep_graph = torch.is_grad_enabled()
    with autocast_off():
        found = (
            None if keep_graph or 0 in call.output_shape else backend.batched_backward(call, grad)
        )
    if found is None:
        return _traced_gradients(backend.declared(call), grad, wanted, keep_graph)
    return tuple(gradient if want else None for gradient, want in zip(found, wanted))


def aliases(values: Iterable[Any]) -> list[Any]:
    """Partial derivatives need their own graph nodes: the offset is often made from the input."""
    return [value.view_as(value) if isinstance(value, Tensor) else value for value in values]


def differentiable_output(call: Call) -> Tensor:
    """The plain form. Where that would be empty, some of torch's own derivatives fail."""
    if 0 not in call.output_shape:
        return call.operator.plain_form(call)
    zero = sum(
        t.flatten()[:0].sum() for t in call.tensors if t is not None and t.is_floating_point()
    )
    output: Tensor = (call[0].new_zeros(call.output_shape) + zero * zero).to(call[0].dtype)
    return output


def _traced_gradients(
    call: Call, grad: Tensor, wanted: Sequence[bool], keep_graph: bool
) -> Tensors:
    with torch.enable_grad(), autocast_off():
        sources = [
            t.detach().requires_grad_() if want and not t.requires_grad else t
            for t, want in zip(aliases(call.tensors), wanted)
        ]
        output = differentiable_output(call.with_tensors(sources))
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
