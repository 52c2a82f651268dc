"""Defines the deformable operator where torchvision's library could not.

The patch's kernels then compute it. The definitions stay for the life of the process, since
captured graphs refer to them.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from deform_compat.native import stock

_ARGUMENTS = (
    "Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, "
    "SymInt stride_h, SymInt stride_w, SymInt pad_h, SymInt pad_w, "
    "SymInt dilation_h, SymInt dilation_w, SymInt groups, SymInt offset_groups, bool use_mask"
)


@functools.cache  # torch drops what a library registered when the library is collected
def _library() -> Any:
    return torch.library.Library("torchvision", "FRAGMENT")


def define() -> None:
    _define(stock.FORWARD, f"({_ARGUMENTS}) -> Tensor")
    _define(stock.BACKWARD, f"(Tensor grad, {_ARGUMENTS}) -> ({', '.join(['Tensor'] * 5)})")
    for operator, key, kernel in (
        (stock.FORWARD, "Meta", _forward_shape),
        (stock.BACKWARD, "Meta", _backward_shapes),
        (stock.FORWARD, "Autograd", _autograd),
    ):
        if not stock.has_kernel(operator, key):
            _library().impl(operator, kernel, key)


def define_nms() -> None:
    """With no kernel. Some releases cannot be imported unless it exists."""
    _define("nms", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def _define(operator: str, signature: str) -> None:
    if not hasattr(torch.ops.torchvision, operator):
        _library().define(operator + signature)


def _forward_shape(input: Tensor, weight: Tensor, offset: Tensor, *_: Any) -> Tensor:
    return input.new_empty((input.shape[0], weight.shape[0], *offset.shape[2:]))


def _backward_shapes(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in arguments[:5])


def _autograd(*arguments: Any) -> Any:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in arguments[:5]):
        return _Differentiated.apply(*arguments)
    return _below_autograd(stock.FORWARD, *arguments)


def _below_autograd(operator: str, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return getattr(torch.ops.torchvision, operator).default(*arguments)


class _Differentiated(torch.autograd.Function):
    """The same pair of operators as with torchvision's own formula, for graph capture."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.save_for_backward(*arguments[:5])
        ctx.numbers = arguments[5:]
        return _below_autograd(stock.FORWARD, *arguments)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        gradients = _below_autograd(stock.BACKWARD, grad, *ctx.saved_tensors, *ctx.numbers)
        return (*gradients, *[None] * len(ctx.numbers))
