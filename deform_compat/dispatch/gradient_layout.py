"""Keeps our gradients out of a trap in torch's batch norm and instance norm.

For one image on a CPU, their backward misreads a gradient that has its channels last and was
reshaped from a list of pixels. So a gradient that may get there leaves us with its pixels last,
as ``grid_sample``'s does. That takes a copy, which most models are spared by a linear layer.
``operators/safe_gradients.py`` does the same for the decompositions.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from deform_compat.core import torch_state
from deform_compat.operators.base import Call, Gradients, Tensors

# Autograd's own nodes can be told apart only by name. Those that begin with one of these make a new
# gradient, whose layout owes nothing to the one that they get.
_NEW_LAYOUT = ("Addmm", "Mm", "Bmm", "Linear", "Convolution", "Softmax", "NativeLayerNorm")
_MOST_NODES = 64  # A longer search would cost more than the copy.


def laid_out(gradient: Tensor, tensor: Tensor, pixel_axes: int) -> Tensor:
    """``tensor``'s gradient in a safe layout.

    ``pixel_axes`` is the number of its axes, between batch and channels, of pixels or queries.
    """
    return _pixels_last(gradient, pixel_axes) if _is_at_risk(tensor, pixel_axes) else gradient


def laid_out_like(gradient: Tensor, tensor: Tensor, pixel_axes: int) -> Tensor:
    """``laid_out``, for a gradient that must first get its tensor's shape and dtype."""
    return laid_out(gradient.reshape(tensor.shape).to(tensor.dtype), tensor, pixel_axes)


def all_laid_out(call: Call, found: Gradients) -> Tensors:
    """For autograd: a gradient or None for each of the call's tensors, in their order."""
    operator = call.operator
    return tuple(
        laid_out(found[name], tensor, axes) if tensor is not None and name in found else None
        for name, tensor, axes in zip(operator.names, call.tensors, operator.pixel_axes)
    )


def watch_selection(call: Call) -> None:
    """For releases whose own loop for ``vmap`` selects each entry, which undoes the layout."""
    for tensor, axes in zip(call.tensors, call.operator.pixel_axes):
        if tensor is None or tensor.grad_fn is None:
            continue
        if tensor.grad_fn.name() == "SelectBackward0" and _is_at_risk(tensor, axes):
            tensor.grad_fn.register_hook(functools.partial(_after_selection, tensor.shape, axes))


def _after_selection(
    entry_shape: torch.Size, pixel_axes: int, grad_inputs: Tensors, grad_outputs: Tensors
) -> Tensors | None:
    """A hook that lays the gradient out again, if ``vmap`` had just one entry."""
    (grad,) = grad_inputs
    if grad is None or grad.numel() != entry_shape.numel():
        return None
    return (_pixels_last(grad.reshape(entry_shape), pixel_axes).view(grad.shape),)


def _pixels_last(gradient: Tensor, pixel_axes: int) -> Tensor:
    """The same values of one image, with each channel's pixels side by side in memory."""
    first_channel_axis = 1 + pixel_axes
    pixels = gradient.shape[1:first_channel_axis].numel()
    channels = gradient.shape[first_channel_axis:].numel()
    matrix = gradient.reshape(pixels, channels)  # This suits any number of axes.
    return matrix.t().contiguous().t().view(gradient.shape)


def _is_at_risk(tensor: Tensor, pixel_axes: int) -> bool:
    if not pixel_axes or not tensor.is_cpu or tensor.shape[0] != 1:
        return False
    return torch_state.is_dynamo_tracing() or _may_reach_a_norm(tensor.grad_fn)


def _may_reach_a_norm(start: Node | None) -> bool:
    """Follows a gradient back through the graph, for as long as it keeps its layout."""
    waiting = [start]
    for _ in range(_MOST_NODES):
        if not waiting:
            return False
        node = waiting.pop()
        name = "" if node is None else node.name()
        if "BatchNorm" in name:  # Instance norm runs as a batch norm.
            return True
        if isinstance(node, BackwardCFunction):  # A custom function may hide a norm.
            return True
        if name.startswith(_NEW_LAYOUT):
            continue
        edges = () if node is None else node.next_functions
        earlier = [source for source, _ in edges if source is not None]
        # A captured graph's input may come from anywhere. It has no node, or an error node.
        is_an_input = not earlier or name.endswith("Error")
        if is_an_input and torch_state.is_recording():
            return True
        waiting += earlier
    return True
