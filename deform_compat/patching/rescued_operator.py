"""Defines the deformable operator where torchvision's library could not.

The patch's kernels then compute and differentiate it. The definitions stay for the life of the
process, since captured graphs refer to them.
"""

import functools
from typing import Any

import torch

from deform_compat.native import torchvision_op


@functools.cache  # torch drops what a library registered when the library is collected
def _library() -> Any:
    return torch.library.Library("torchvision", "FRAGMENT")


def define() -> None:
    _define(torchvision_op.FORWARD, f"({torchvision_op.SCHEMA}) -> Tensor")
    gradients = ", ".join(["Tensor"] * 5)
    _define(torchvision_op.BACKWARD, f"(Tensor grad, {torchvision_op.SCHEMA}) -> ({gradients})")
    for operator, kernel in (
        (torchvision_op.FORWARD, torchvision_op.output_like),
        (torchvision_op.BACKWARD, torchvision_op.gradients_like),
    ):
        if not torchvision_op.has_kernel(operator, "Meta"):
            _library().impl(operator, kernel, "Meta")


def define_nms() -> None:
    """With no kernel. Some releases cannot be imported unless it exists."""
    _define("nms", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def _define(operator: str, signature: str) -> None:
    if not hasattr(torch.ops.torchvision, operator):
        _library().define(operator + signature)
