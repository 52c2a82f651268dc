"""Derivatives that no kernel has: those of a gradient, and gradients under ``vmap``.

They come from autograd over the operator's decomposition.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from deform_compat.core import differentiation, tensor_kinds
from deform_compat.core.device import device_of
from deform_compat.core.private import autocast_off
from deform_compat.dispatch.gradient_layout import all_laid_out
from deform_compat.dispatch.reporting import run_reported_backward
from deform_compat.operators.backend import AnyBackend, Kept
from deform_compat.operators.base import Call, Gradients, Tensors, Wanted
from deform_compat.operators.calls import by_name, differentiable, without_tensors

_Value = TypeVar("_Value")


def differentiable_gradients(
    backend: AnyBackend, call: Call, grad: Tensor, wanted: Wanted, kept: Kept
) -> Gradients:
    """Under ``create_graph=True``: the back end's own gradients, made differentiable."""
    names = [name for name in call.operator.names if name in wanted]
    backward = _Backward(backend, without_tensors(call), names, kept)
    return dict(zip(names, _Gradients.apply(backward, grad, *call.tensors)))


class _Backward(NamedTuple):
    backend: AnyBackend
    outline: Call
    wanted: list[str]
    kept: Kept


class _Gradients(torch.autograd.Function):
    """Its forward is a back end's backward. Its backward differentiates the decomposition's."""

    @staticmethod
    def forward(ctx: Any, backward: _Backward, grad: Tensor, *tensors: Tensor | None) -> Tensors:
        ctx.backend = backward.backend
        ctx.outline = backward.outline
        ctx.wanted = backward.wanted
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, *tensors)
        call = backward.outline.with_tensors(tensors)
        found = run_reported_backward(backward.backend, call, grad, backward.wanted, backward.kept)
        return tuple(found.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Tensors:
        """A cotangent is the gradient of one of the gradients, or None if that one went unused."""
        keep_graph = torch.is_grad_enabled()
        used = {
            name: cotangent
            for name, cotangent in zip(ctx.wanted, cotangents)
            if cotangent is not None
        }
        with torch.enable_grad():
            grad, *tensors = aliases(ctx.saved_tensors)
            call = ctx.backend.with_own_edge_rule(ctx.outline.with_tensors(tensors))
            first_order = _traced_gradients(call, grad, used, keep_graph=True)
        arguments = {"backward": None, "grad": grad, **dict(zip(call.operator.names, tensors))}
        sources = {
            name: tensor
            for (name, tensor), is_needed in zip(arguments.items(), ctx.needs_input_grad)
            if is_needed
        }
        pairs = [(gradient, used[name]) for name, gradient in first_order.items()]
        found = _pull_back(pairs, sources, keep_graph)
        return None, found.get("grad"), *all_laid_out(call, found)


def is_beyond_kernels(grad: Tensor) -> bool:
    """Whether no kernel can read this gradient: it is batched, or in a lazy device's wrapper."""
    if tensor_kinds.is_batched(grad):
        return True
    is_wrapped = not grad.is_cpu and device_of(grad).wraps_tensors
    return is_wrapped and differentiation.needs_decomposition([grad])


def batched_gradients(backend: AnyBackend, call: Call, grad: Tensor, wanted: Wanted) -> Gradients:
    """For a gradient that is beyond the kernels."""
    keep_graph = torch.is_grad_enabled()
    if not keep_graph and 0 not in call.output_shape:
        with autocast_off():
            found = backend.batched_backward(call, grad)
        if found:
            return {name: found[name] for name in wanted}
    return _traced_gradients(backend.with_own_edge_rule(call), grad, wanted, keep_graph)


def aliases(values: Iterable[_Value]) -> list[_Value | Tensor]:
    """Gives each tensor a node of its own in the graph, for the sake of partial derivatives.

    The offset is often made from the input. Without aliases, the input's gradient would include
    what reaches it through the offset.
    """
    return [value.view_as(value) if isinstance(value, Tensor) else value for value in values]


def differentiable_output(call: Call) -> Tensor:
    """The decomposition's output. Where that would be empty, some of torch's derivatives fail."""
    if 0 not in call.output_shape:
        output: Tensor = call.operator.decomposition(call)
        return output
    # An empty sum ties the output to each tensor, and its square does so for second derivatives.
    tensors = by_name(call)
    zero = sum(tensors[name].flatten()[:0].sum() for name in differentiable(call))
    return (call.input.new_zeros(call.output_shape) + zero * zero).to(call.input.dtype)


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


def _pull_back(
    pairs: list[tuple[Tensor, Tensor]], sources: dict[str, Tensor], keep_graph: bool
) -> Gradients:
    """The sources' gradients. Each pair is an output and the gradient that reaches it."""
    pairs = [(output, grad) for output, grad in pairs if output.requires_grad]
    if not pairs or not sources:
        return {}
    outputs, grads = zip(*pairs)
    with autocast_off():
        found = torch.autograd.grad(
            outputs, list(sources.values()), grads, create_graph=keep_graph, allow_unused=True
        )
    return {name: gradient for name, gradient in zip(sources, found) if gradient is not None}
