"""Gradients for the extensions' backward functions, which upstream's own autograd calls."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

import deform_compat.dispatch.aggregate_operator  # noqa: F401 - it defines the operator
from deform_compat.core.calls import (
    AggregateCall,
    Call,
    ConvCall,
    Tensors,
    tensor_names,
    working_dtype,
)
from deform_compat.core.nonfinite import SAFE_OFFSET, with_bounded_offsets
from deform_compat.core.positions import on_lower_edge
from deform_compat.core.torch_state import is_batched, is_plain_eager
from deform_compat.dispatch.execute import execute_backward
from deform_compat.extensions.checks import check_like
from deform_compat.native import stock


def gradients_of(call: Call, grad_output: Any, names: Collection[str]) -> dict[str, Tensor]:
    """The gradients of the call's tensors that are named, and of no others."""
    check_like("grad_output", grad_output, call.input, call.output_shape)
    order = tensor_names(call)
    wanted = [name in names for name in order]
    if is_plain_eager((*call.tensors, grad_output)) and not is_batched(grad_output):
        found = execute_backward(call, grad_output, wanted)
    elif isinstance(call, ConvCall):
        found = _conv_operator(call, grad_output)
    else:
        found = _aggregate_operator(call, grad_output)
    return {name: g for name, g in zip(order, found) if name in names and g is not None}


def _conv_operator(call: ConvCall, grad: Tensor) -> Tensors:
    """``torch.compile`` traces upstream's backward too, and needs an operator to record."""
    dtype = working_dtype(call.input.dtype)
    wide = call.with_tensors([None if t is None else t.to(dtype) for t in call.tensors])
    if not stock.rerouted:
        wide = with_bounded_offsets(wide, SAFE_OFFSET)
    input, weight, offset, mask, bias = torch.ops.torchvision._deform_conv2d_backward(
        grad.to(dtype), *stock.operator_arguments(wide)
    )
    found = (input, offset.masked_fill(on_lower_edge(call), 0), weight, bias, mask)
    return tuple([None if t is None else g.to(t.dtype) for g, t in zip(found, call.tensors)])


def _aggregate_operator(call: AggregateCall, grad: Tensor) -> Tensors:
    options = (*call.window, call.groups, call.offset_scale, call.remove_center)
    found = torch.ops.deform_compat.aggregate_backward(grad, [True] * 3, *call.tensors, *options)
    return tuple(found)
