"""Autograd over any back end. First derivatives are its own, higher ones the decomposition's."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import torch_state
from deform_compat.core.device import device_of
from deform_compat.core.private import autocast_off
from deform_compat.core.torch_state import hidden_from_dynamo
from deform_compat.dispatch import reporting
from deform_compat.dispatch.gradient_layout import all_laid_out
from deform_compat.dispatch.graphs import RECORDER
from deform_compat.dispatch.routing import backend_for, choose
from deform_compat.native import interop
from deform_compat.native.torchvision_op import Operands
from deform_compat.operators.backend import Backend, Kept, run_backward, run_forward
from deform_compat.operators.base import Call, Gradients, Tensors, Wanted, by_name, differentiable
from deform_compat.settings import state


def reported_backward(
    backend: Backend[Any], call: Call, grad: Tensor, wanted: Wanted, kept: Kept, route: Any = None
) -> Gradients:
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
    def forward(ctx: Any, backend: Backend[Any], forced: Any, call: Any, *tensors: Any) -> Tensor:
        output, kept = run_forward(backend, call, keep=True)
        if kept and torch_state.has_saved_tensor_hooks():
            kept = ()  # a checkpoint may be recomputed on a path that does not have them
        ctx.backend, ctx.forced = backend, forced
        # Tensors go through save_for_backward, so that hooks and checks see them.
        ctx.outline = _outline_of(call)
        is_torchvisions = interop.is_torchvisions(call.operator)
        ctx.save_for_backward(*(interop.saved(call) if is_torchvisions else tensors), *kept)
        return output

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Tensors:  # type: ignore[override]
        backend, outline, operator = ctx.backend, ctx.outline, ctx.outline.operator
        _, _, _, *needed = ctx.needs_input_grad
        wanted = list(itertools.compress(operator.names, needed))
        saved = ctx.saved_tensors
        saved, kept = saved[: len(operator.names)], saved[len(operator.names) :]
        saved = Operands(*saved).in_call_order() if interop.is_torchvisions(operator) else saved
        call = outline.with_tensors([there and t for there, t in zip(outline, saved)])
        if is_beyond_kernels(grad):
            found = batched_gradients(backend, call, grad, wanted)
            return None, None, None, *all_laid_out(call, found)
        if not torch_state.is_ordinary_eager((grad, *call.tensors)):
            backend, kept = RECORDER, ()
        elif torch.are_deterministic_algorithms_enabled() and backend.reasons(call):  # it is new
            backend, kept = backend_for(choose(call, ctx.forced).backend, call, ctx.forced), ()
        if torch.is_grad_enabled():
            found = differentiable_gradients(backend, call, grad, wanted, kept)
        else:
            found = reported_backward(backend, call, grad, wanted, kept)
        return None, None, None, *all_laid_out(call, found)


# Without the checks for torch.func, which are felt in a tiny call.
apply_to_ordinary: Any = super(torch.autograd.Function, Deformable).apply  # type: ignore[misc]


def differentiable_gradients(
    backend: Backend[Any], call: Call, grad: Tensor, wanted: Wanted, kept: Kept
) -> Gradients:
    names = [name for name in call.operator.names if name in wanted]
    results = _Gradients.apply((backend, _outline_of(call), names, kept), grad, *call.tensors)
    return dict(zip(names, results))


def _outline_of(call: Call) -> Call:
    """With True in the place of each tensor, so that it keeps none alive."""
    return call.with_tensors([None if tensor is None else True for tensor in call.tensors])


class _Gradients(torch.autograd.Function):
    """Under ``create_graph=True``: the back end's own gradients, made differentiable."""

    @staticmethod
    def forward(ctx: Any, plan: tuple[Any, ...], grad: Tensor, *tensors: Any) -> Tensors:
        ctx.backend, ctx.outline, ctx.wanted, kept = plan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, *tensors)
        call = ctx.outline.with_tensors(tensors)
        return tuple(reported_backward(ctx.backend, call, grad, ctx.wanted, kept).values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Tensors:
        keep_graph, (_, *needed) = torch.is_grad_enabled(), ctx.needs_input_grad
        used = {name: one for name, one in zip(ctx.wanted, cotangents) if one is not None}
        with torch.enable_grad():
            grad, *tensors = values = aliases(ctx.saved_tensors)
            call = ctx.backend.declared(ctx.outline.with_tensors(tensors))
            first_order = _traced_gradients(call, grad, used, keep_graph=True)
        sources = dict(itertools.compress(zip(("grad", *call.operator.names), values), needed))
        pairs = [(gradient, used[name]) for name, gradient in first_order.items()]
        found = _pull_back(pairs, sources, keep_graph)
        return None, found.get("grad"), *all_laid_out(call, found)


def is_beyond_kernels(grad: Tensor) -> bool:
    is_lazy = not grad.is_cpu and device_of(grad).wraps_tensors
    return torch_state.is_batched(grad) or (is_lazy and torch_state.needs_decomposition([grad]))


def batched_gradients(backend: Backend[Any], call: Call, grad: Tensor, wanted: Wanted) -> Gradients:
    """For a gradient that no kernel can read."""
    keep_graph = torch.is_grad_enabled()
    if not keep_graph and 0 not in call.output_shape:
        with autocast_off():
            if found := backend.batched_backward(call, grad):
                return {name: found[name] for name in wanted}
    return _traced_gradients(backend.declared(call), grad, wanted, keep_graph)


def aliases(values: Iterable[Any]) -> list[Any]:
    """Partial derivatives need their own graph nodes: the offset is often made from the input."""
    return [value.view_as(value) if isinstance(value, Tensor) else value for value in values]


def differentiable_output(call: Call) -> Tensor:
    """The decomposition. Where that would be empty, some of torch's own derivatives fail."""
    if 0 not in call.output_shape:
        return call.operator.decomposition(call)
    zero = sum(by_name(call)[name].flatten()[:0].sum() for name in differentiable(call))
    output: Tensor = (call.input.new_zeros(call.output_shape) + zero * zero).to(call.input.dtype)
    return output


def _traced_gradients(call: Call, grad: Tensor, wanted: Wanted, keep_graph: bool) -> Gradients:
    with torch.enable_grad(), autocast_off():
        call = call.with_tensors(aliases(call.tensors))
        sources = {
            name: tensor if tensor.requires_grad else tensor.detach().requires_grad_()
            for name, tensor in by_name(call).items()
            if name in wanted
        }
        output = differentiable_output(call._replace(**sources))
    return _pull_back([(output, grad)], sources, keep_graph)


def _pull_back(pairs: list[Any], sources: Gradients, keep_graph: bool) -> Gradients:
    """Each pair is an output and its cotangent."""
    pairs = [(output, cotangent) for output, cotangent in pairs if output.requires_grad]
    if not pairs or not sources:
        return {}
    outputs, cotangents = zip(*pairs)
    with autocast_off():
        options = {"create_graph": keep_graph, "allow_unused": True}
        found = torch.autograd.grad(outputs, [*sources.values()], cotangents, **options)
    return {name: gradient for name, gradient in zip(sources, found) if gradient is not None}
