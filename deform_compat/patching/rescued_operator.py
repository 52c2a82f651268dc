"""Defines the deformable operator where torchvision's library could not.

The patch's kernels then compute and differentiate it. The definitions stay for the life of the
process, since captured graphs refer to them.
"""

import functools
from typing import Any

import torch

from deform_compat.operators.conv import stock


@functools.cache  # torch drops what a library registered when the library is collected
def _library() -> Any:
    return torch.library.Library("torchvision", "FRAGMENT")


def define() -> None:
    _define(stock.FORWARD, f"({stock.SCHEMA}) -> Tensor")
    _define(stock.BACKWARD, f"(Tensor grad, {stock.SCHEMA}) -> ({', '.join(['Tensor'] * 5)})")
    for operator, kernel in (
        (stock.FORWARD, stock.output_like),
        (stock.BACKWARD, stock.gradients_like),
    ):
        if not stock.has_kernel(operator, "Meta"):
            _library().impl(operator, kernel, "Meta")


def define_nms() -> None:
    """With no kernel. Some releases cannot be imported unless it exists."""
    _define("nms", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def _define(operator: str, signature: str) -> None:
    if not hasattr(torch.ops.torchvision, operator):
        _library().define(operator + signature)
