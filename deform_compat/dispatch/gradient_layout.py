"""Keeps our gradients out of a trap in torch's batch norm and instance norm.

For one image on a CPU, their backward misreads a gradient that has its channels last and was
reshaped from a list of pixels. So a gradient that may get there leaves us with its pixels last,
as ``grid_sample``'s does. That takes a copy, which most models are spared by a linear layer.
``operators/safe_gradients.py`` does the same for the decompositions.
"""

from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from deform_compat.core import torch_state
from deform_compat.operators.base import Call, Gradients, Tensors

# These nodes make a new gradient, whose layout owes nothing to the one that they get.
_NEW_LAYOUT = ("Addmm", "Mm", "Bmm", "Linear", "Convolution", "Softmax", "NativeLayerNorm")
_MOST_NODES = 64


def laid_out(gradient: Tensor, tensor: Tensor, pixel_axes: int) -> Tensor:
    """``tensor``'s gradient. So many of its axes, after the batch's, count pixels or queries."""
    return _pixels_last(gradient, pixel_axes) if _is_at_risk(tensor, pixel_axes) else gradient


def all_laid_out(call: Call, found: Gradients) -> Tensors:
    """In the order of the call's tensors, for autograd."""
    return tuple(
        laid_out(found[name], tensor, axes) if name in found else None
        for name, tensor, axes in zip(call.operator.names, call.tensors, call.operator.pixel_axes)
    )


def watch_selection(call: Call) -> None:
    """torch's own loop for ``vmap`` selects each entry, and that backward undoes the layout."""
    for tensor, axes in zip(call.tensors, call.operator.pixel_axes):
        if tensor is not None and (node := tensor.grad_fn) and node.name() == "SelectBackward0":

            def hook(grads: Any, _: Any, shape: Any = tensor.shape, axes: int = axes) -> Any:
                if (grad := grads[0]) is not None and grad.numel() == shape.numel():
                    return (_pixels_last(grad.reshape(shape), axes).view(grad.shape),)

            if _is_at_risk(tensor, axes):
                node.register_hook(hook)


def _pixels_last(gradient: Tensor, pixel_axes: int) -> Tensor:
    pixels = gradient.shape[1 : 1 + pixel_axes].numel()
    matrix = gradient.reshape(pixels, gradient.shape[1 + pixel_axes :].numel())
    return matrix.t().contiguous().t().view(gradient.shape)  # a matrix has the quickest transpose


def _is_at_risk(tensor: Tensor, pixel_axes: int) -> bool:
    if not pixel_axes or not tensor.is_cpu or tensor.shape[0] != 1:
        return False
    if torch_state.is_dynamo_tracing():
        return True
    nodes: list[Any] = [tensor.grad_fn]
    for _ in range(_MOST_NODES):
        if not nodes:
            return False
        node = nodes.pop()
        name = "" if node is None else node.name()
        if "BatchNorm" in name or isinstance(node, BackwardCFunction):
            return True
        if not name.startswith(_NEW_LAYOUT):
            earlier = [one for one, _ in getattr(node, "next_functions", ()) if one is not None]
            # A captured graph's input may come from anywhere.
            if (not earlier or name.endswith("Error")) and torch_state.is_recording():
                return True
            nodes += earlier
    return True
