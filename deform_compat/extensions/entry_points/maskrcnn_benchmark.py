"""The RoI operators and the focal loss in maskrcnn-benchmark's ``_C``. They return their results.

They are not deformable operators, so a real build is trusted with them.
"""

import torch
from torch import Tensor

from deform_compat.extensions import detection, focal_loss
from deform_compat.extensions.detection import RoiAlign
from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point
from deform_compat.extensions.focal_loss import FocalLoss


@entry_point(Kind.FORWARD, is_compared=False)
def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    aligned_height: int,
    aligned_width: int,
    sampling_ratio: int,
) -> Tensor:
    size = (aligned_height, aligned_width)
    output = input.new_empty((len(rois), input.shape[1], *detection.checked_output_size(size)))
    options = RoiAlign(size, spatial_scale, sampling_ratio, aligned=False)
    detection.roi_align_forward(input, rois, options, output)
    return output


@entry_point(Kind.BACKWARD, is_compared=False, is_differentiable=False)
def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    spatial_scale: float,
    aligned_height: int,
    aligned_width: int,
    batch: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
) -> Tensor:
    size = (aligned_height, aligned_width)
    grad_input = grad_output.new_zeros((batch, channels, height, width))
    options = RoiAlign(size, spatial_scale, sampling_ratio, aligned=False)
    detection.roi_align_backward(grad_output, rois, options, grad_input)
    return grad_input


@entry_point(Kind.FORWARD, is_compared=False)
def roi_pool_forward(
    input: Tensor, rois: Tensor, spatial_scale: float, aligned_height: int, aligned_width: int
) -> tuple[Tensor, Tensor]:
    return detection.roi_pool_forward(input, rois, (aligned_height, aligned_width), spatial_scale)


@entry_point(Kind.BACKWARD, is_compared=False, is_differentiable=False)
def roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    argmax: Tensor,
    spatial_scale: float,
    aligned_height: int,
    aligned_width: int,
    batch: int,
    channels: int,
    height: int,
    width: int,
) -> Tensor:
    size = (aligned_height, aligned_width)
    return detection.roi_pool_backward(grad_output, input, rois, size, spatial_scale)


@entry_point(Kind.FORWARD, is_compared=False)
def sigmoid_focalloss_forward(
    input: Tensor, target: Tensor, classes: int, gamma: float, alpha: float
) -> Tensor:
    output = torch.empty_like(input)
    focal_loss.forward_into_buffer(_focal_loss(input, target, gamma, alpha), output)
    return _zero_the_ignored_rows(output, target)


@entry_point(Kind.BACKWARD, is_compared=False, is_differentiable=False)
def sigmoid_focalloss_backward(
    input: Tensor, target: Tensor, grad_output: Tensor, classes: int, gamma: float, alpha: float
) -> Tensor:
    slopes = torch.empty_like(input)
    focal_loss.backward_into_buffer(_focal_loss(input, target, gamma, alpha), slopes)
    return _zero_the_ignored_rows(slopes, target).mul_(grad_output)


def _focal_loss(input: Tensor, target: Tensor, gamma: float, alpha: float) -> FocalLoss:
    """This project's classes begin at 1, and 0 is the background."""
    return FocalLoss(input, target.long() - 1, weight=None, gamma=gamma, alpha=alpha)


def _zero_the_ignored_rows(result: Tensor, target: Tensor) -> Tensor:
    """A negative class marks a row to be ignored."""
    return result.masked_fill_((target.long() < 0).unsqueeze(1), 0)


BY_NAME: Table = {
    "roi_align_forward": roi_align_forward,
    "roi_align_backward": roi_align_backward,
    "roi_pool_forward": roi_pool_forward,
    "roi_pool_backward": roi_pool_backward,
    "sigmoid_focalloss_forward": sigmoid_focalloss_forward,
    "sigmoid_focalloss_backward": sigmoid_focalloss_backward,
}
