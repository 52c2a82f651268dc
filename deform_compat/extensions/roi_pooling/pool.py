"""The forward and the backward of a pooling, wherever its bins lie."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import check_like, check_tensors
from deform_compat.core.differentiation import own_autograd
from deform_compat.core.tensor_kinds import viewable
from deform_compat.core.torch_state import hidden_from_dynamo, is_exporting, traceable_autocast_off
from deform_compat.extensions.roi_pooling import bins, decomposition
from deform_compat.extensions.roi_pooling.layout import Layout, PoolTensors, as_output

LayOut = Callable[[PoolTensors], Layout]


class Pooled(NamedTuple):
    output: Tensor  # [boxes, channels, rows, columns]
    samples: Tensor  # In the same shape, the number of samples behind each value.


class PoolGradients(NamedTuple):
    input: Tensor
    offset: Tensor | None


def forward(lay_out: LayOut, tensors: PoolTensors) -> Pooled:
    """Autograd can differentiate the output once."""
    if not is_exporting():
        return _forward_in_tiles(lay_out, tensors)
    _check(tensors)
    with traceable_autocast_off(tensors.input.device.type):
        layout = lay_out(tensors)
        means, counts = decomposition.average(layout.bins)
    output, samples = _as_outputs(layout, means, counts, tensors.input.dtype)
    # contiguous() would ask whether there is one box, and the graph would keep the answer.
    dense = torch.contiguous_format
    return Pooled(output.clone(memory_format=dense), samples.clone(memory_format=dense))


@hidden_from_dynamo
def _forward_in_tiles(lay_out: LayOut, tensors: PoolTensors) -> Pooled:
    _check(tensors)
    input, rois, offset = tensors
    layout = lay_out(PoolTensors(viewable(input), viewable(rois), viewable(offset)))
    means, counts = bins.average(layout.bins)
    output, samples = _as_outputs(layout, means, counts, input.dtype)
    return Pooled(output.contiguous(), samples.contiguous())


def _as_outputs(layout: Layout, means: Tensor, counts: Tensor, dtype: torch.dtype) -> Pooled:
    samples = counts[:, None].expand_as(means)
    return Pooled(as_output(layout, means).to(dtype), as_output(layout, samples).to(dtype))


@hidden_from_dynamo
def backward(lay_out: LayOut, tensors: PoolTensors, grad_output: Tensor) -> PoolGradients:
    """bins.py gives the gradients of the layout, and autograd takes them back to the tensors."""
    _check(tensors)
    with own_autograd():
        input = _as_leaf(tensors.input)
        offset = None if tensors.offset is None else _as_leaf(tensors.offset)
        layout = lay_out(PoolTensors(input, tensors.rois, offset))
    check_like("grad_output", grad_output, input, layout.output_shape())
    with torch.no_grad():
        grad_means = layout.by_bin(grad_output).to(layout.bins.table.dtype)
        found = bins.gradients(layout.bins, grad_means, wants_first=offset is not None)
    if offset is None:
        (grad_input,) = torch.autograd.grad(layout.bins.table, input, found.table)
        return PoolGradients(grad_input, offset=None)
    grad_input, grad_offset = torch.autograd.grad(
        (layout.bins.table, layout.bins.first), (input, offset), (found.table, found.first)
    )
    return PoolGradients(grad_input, grad_offset)


def _check(tensors: PoolTensors) -> None:
    check_tensors(("input", "rois", "offset"), tensors, optional=("offset",))


def _as_leaf(tensor: Tensor) -> Tensor:
    """Integers can have no gradient. They pass here, and the layout's checks report them."""
    return tensor.detach().requires_grad_(tensor.is_floating_point())
