"""Defines the deformable operator where torchvision's library could not.

The patch's kernels then compute and differentiate it. The definitions stay for the life of the
process, since captured graphs refer to them.
"""

import functools
from collections.abc import Callable

import torch
from torch.library import Library

from deform_compat.native import torchvision_op
from deform_compat.native.torchvision_op import BACKWARD, FORWARD, SCHEMA


@functools.cache  # The cache keeps the library alive. If it were collected, its operators would go.
def _library() -> Library:
    return Library("torchvision", "FRAGMENT")


def define() -> None:
    _define(FORWARD, f"({SCHEMA}) -> Tensor")
    _define(BACKWARD, f"(Tensor grad, {SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
    _add_meta_kernel(FORWARD, torchvision_op.output_like)
    _add_meta_kernel(BACKWARD, torchvision_op.gradients_like)


def define_nms() -> None:
    """Some releases cannot be imported unless that operator exists. It gets no kernel."""
    _define("nms", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def _define(operator: str, signature: str) -> None:
    """A library that was built for another CUDA has loaded, and has defined its operators."""
    if not hasattr(torch.ops.torchvision, operator):
        _library().define(operator + signature)


def _add_meta_kernel(operator: str, kernel: Callable[..., object]) -> None:
    if not torchvision_op.has_kernel(operator, "Meta"):
        _library().impl(operator, kernel, "Meta")
