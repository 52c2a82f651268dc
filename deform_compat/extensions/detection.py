"""Detectors' ``nms``, RoIAlign and RoIPool, on torchvision's kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import (
    MOST_POINTS,
    Sizes,
    as_int,
    as_sizes,
    check_like,
    check_tensors,
)
from deform_compat.core.differentiation import own_autograd
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_dispatcher import dispatch_key
from deform_compat.core.torch_state import is_compiling, untraced
from deform_compat.extensions.roi_pooling.rois import check_rois
from deform_compat.native import torchvision_op

_MOST_ELEMENTS = 2**31 - 1  # torchvision indexes with an int.


class RoiAlign(NamedTuple):
    """The options of ``torchvision.ops.roi_align``."""

    output_size: Sizes
    spatial_scale: float
    sampling_ratio: int
    aligned: bool


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """The kept indices, best first. ``offset`` is added to each box's width and height."""
    import torchvision

    check_tensors(("boxes", "scores"), (boxes, scores))
    with untraced():
        if boxes.shape[1:] != (4,) or scores.shape != boxes.shape[:1]:
            raise RuntimeError(
                f"boxes and scores have shapes {tuple(boxes.shape)} and {tuple(scores.shape)}, "
                f"expected [count, 4] and [count]"
            )
    corners, scores = _for_torchvision("nms", boxes, scores)
    if offset:
        corners = torch.cat([corners[:, :2], corners[:, 2:] + offset], dim=1)
    kept: Tensor = torchvision.ops.nms(corners, scores, iou_threshold)
    return kept.to(boxes.device)


def roi_align_forward(input: Tensor, rois: Tensor, options: RoiAlign, output: Tensor) -> None:
    """Overwrites ``output``."""
    import torchvision

    _check_roi_align(input, rois, output, options, maps_name="input", pooled_name="output")
    input, rois = _for_torchvision("roi_align", input, rois)
    size, scale, ratio, aligned = options
    output.copy_(torchvision.ops.roi_align(input, rois, size, scale, ratio, aligned))


def roi_align_backward(
    grad_output: Tensor, rois: Tensor, options: RoiAlign, grad_input: Tensor
) -> None:
    """Adds to ``grad_input``."""
    _check_roi_align(
        grad_input, rois, grad_output, options, maps_name="grad_input", pooled_name="grad_output"
    )
    grad_output, rois = _for_torchvision("_roi_align_backward", grad_output, rois)
    size, scale, ratio, aligned = options
    gradient = torch.ops.torchvision._roi_align_backward(
        grad_output, rois, scale, *size, *grad_input.shape, ratio, aligned
    )
    grad_input.add_(gradient.to(grad_input.device))


def roi_pool_forward(
    input: Tensor, rois: Tensor, output_size: Sizes, spatial_scale: float
) -> tuple[Tensor, Tensor]:
    """Each bin's maximum, and the place of that maximum."""
    output_size = checked_output_size(output_size)
    check_tensors(("input", "rois"), (input, rois))
    check_rois(input, rois, output_size, spatial_scale, ratio=1)
    maps, rois = _for_torchvision("roi_pool", input, rois)
    output, places = torch.ops.torchvision.roi_pool(maps, rois, spatial_scale, *output_size)
    return output.to(input), places.to(input.device)


def roi_pool_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, output_size: Sizes, spatial_scale: float
) -> Tensor:
    """It finds the maxima again, since the caller's places would become addresses unchecked."""
    with own_autograd():
        leaf = input.detach().requires_grad_()
        output, _ = roi_pool_forward(leaf, rois, output_size, spatial_scale)
        (gradient,) = torch.autograd.grad(output, leaf, grad_output)
        return gradient


def checked_output_size(size: Sizes) -> Sizes:
    return as_sizes("the output size", size, minimum=1, maximum=MOST_POINTS)


def _check_roi_align(
    maps: Tensor, rois: Tensor, pooled: Tensor, options: RoiAlign, maps_name: str, pooled_name: str
) -> None:
    """``maps`` is the input or its gradient, and ``pooled`` is the output or its gradient."""
    names = (maps_name, "rois", pooled_name)
    tensors = (maps, rois, pooled)
    check_tensors(names, tensors)
    with untraced():
        size = checked_output_size(options.output_size)
    # mmcv refuses a reversed box only on a CPU.
    is_ordered = bool(options.aligned) and rois.is_cpu
    check_rois(maps, rois, size, options.spatial_scale, options.sampling_ratio, ordered=is_ordered)
    with untraced():
        check_like(pooled_name, pooled, maps, (rois.shape[0], maps.shape[1], *size))
        for name, tensor in zip(names, tensors):
            as_int(f"the number of elements in {name}", tensor.numel(), 0, _MOST_ELEMENTS)


def _for_torchvision(operator: str, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one dtype of float32 or better, and on the CPU if their device lacks the kernel."""
    dtype = working_dtype(torch.promote_types(first.dtype, second.dtype))
    device = first.device
    if not is_compiling() and not torchvision_op.has_kernel(operator, dispatch_key(device.type)):
        device = torch.device("cpu")
    return first.to(device, dtype), second.to(device, dtype)
