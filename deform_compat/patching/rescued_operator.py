"""Defines the deformable operator where torchvision's library could not.

The patch's kernels then compute it. The definitions stay for the life of the process, since
captured graphs refer to them.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.torch_dispatcher import below_autograd
from deform_compat.operators.conv import stock


@functools.cache  # torch drops what a library registered when the library is collected
def _library() -> Any:
    return torch.library.Library("torchvision", "FRAGMENT")


def define() -> None:
    _define(stock.FORWARD, f"({stock.SCHEMA}) -> Tensor")
    _define(stock.BACKWARD, f"(Tensor grad, {stock.SCHEMA}) -> ({', '.join(['Tensor'] * 5)})")
    for operator, key, kernel in (
        (stock.FORWARD, "Meta", stock.output_like),
        (stock.BACKWARD, "Meta", stock.gradients_like),
        (stock.FORWARD, "Autograd", _Differentiated.apply),
    ):
        if not stock.has_kernel(operator, key):
            _library().impl(operator, kernel, key)


def define_nms() -> None:
    """With no kernel. Some releases cannot be imported unless it exists."""
    _define("nms", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def _define(operator: str, signature: str) -> None:
    if not hasattr(torch.ops.torchvision, operator):
        _library().define(operator + signature)


class _Differentiated(torch.autograd.Function):
    """The same pair of operators as with torchvision's own formula, for graph capture."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.save_for_backward(*arguments[:5])
        ctx.numbers = arguments[5:]
        with below_autograd():
            return stock.overload(stock.FORWARD)(*arguments)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        with below_autograd():
            gradients = stock.overload(stock.BACKWARD)(grad, *ctx.saved_tensors, *ctx.numbers)
        return (*gradients, *[None] * len(ctx.numbers))
