"""NMS, the RoI operators and the focal loss in the ``_C`` of maskrcnn-benchmark and its forks.

They are not deformable operators, so a real build is trusted with them.
"""

import torch
from torch import Tensor

from deform_compat.core.arguments import check_tensors
from deform_compat.extensions.detection import (
    focal_loss,
    regions,
    soft_suppression,
    suppression,
)
from deform_compat.extensions.detection.focal_loss import LabelledLoss
from deform_compat.extensions.detection.regions import RoiAlign
from deform_compat.extensions.detection.soft_suppression import Decay, SoftNms
from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point


@entry_point(Kind.PLAIN, is_compared=False)
def nms(dets: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """The kept indices, in ascending order. A box includes its last pixel.

    An overlap at the threshold suppresses in upstream's kernel for the CPU, and not in the other.
    """
    suppression.check_scored_boxes(dets, scores)
    kept = suppression.nms(dets, scores, threshold, offset=1, is_inclusive=dets.is_cpu)
    return kept.sort().values


@entry_point(Kind.PLAIN, is_compared=False)
def ml_nms(dets: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """``nms`` within each label. Upstream has only a kernel for CUDA."""
    suppression.check_scored_boxes(dets, scores)
    check_tensors(("dets", "labels"), (dets, labels))
    if labels.shape != scores.shape:
        raise RuntimeError(
            f"labels has shape {tuple(labels.shape)}, expected {tuple(scores.shape)}"
        )
    kept = [labels.new_zeros(0, dtype=torch.int64)]  # ``cat`` needs a tensor, even with no boxes.
    for label in labels.unique():
        chosen = (labels == label).nonzero().flatten()
        kept.append(chosen[suppression.nms(dets[chosen], scores[chosen], threshold, offset=1)])
    return torch.cat(kept).sort().values


@entry_point(Kind.PLAIN, is_compared=False)
def soft_nms(dets: Tensor, scores: Tensor, threshold: float, sigma: float) -> tuple[Tensor, Tensor]:
    """GLIP's. It gives the kept indices and their new scores, and its threshold is on the score."""
    options = SoftNms(Decay.GAUSSIAN, iou_threshold=0, sigma=sigma, min_score=threshold, offset=1)
    kept = soft_suppression.suppress(dets, scores, options)
    return kept.indices, kept.scores.to(scores.dtype)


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
    options = RoiAlign(size, spatial_scale, sampling_ratio, aligned=False)
    return regions.roi_align(input, rois, options)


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
    options = RoiAlign(size, spatial_scale, sampling_ratio, aligned=False)
    shape = (batch, channels, height, width)
    return regions.roi_align_gradient(grad_output, rois, options, shape)


@entry_point(Kind.FORWARD, is_compared=False)
def roi_pool_forward(
    input: Tensor, rois: Tensor, spatial_scale: float, aligned_height: int, aligned_width: int
) -> tuple[Tensor, Tensor]:
    return regions.roi_pool_forward(input, rois, (aligned_height, aligned_width), spatial_scale)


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
    return regions.roi_pool_backward(grad_output, input, rois, size, spatial_scale)


@entry_point(Kind.FORWARD, is_compared=False)
def sigmoid_focalloss_forward(
    input: Tensor, target: Tensor, classes: int, gamma: float, alpha: float
) -> Tensor:
    """The classes begin at 1, and 0 is the background."""
    loss = LabelledLoss(input, target, classes, gamma, alpha, first_label=1)
    return focal_loss.labelled_forward(loss)


@entry_point(Kind.BACKWARD, is_compared=False, is_differentiable=False)
def sigmoid_focalloss_backward(
    input: Tensor, target: Tensor, grad_output: Tensor, classes: int, gamma: float, alpha: float
) -> Tensor:
    loss = LabelledLoss(input, target, classes, gamma, alpha, first_label=1)
    return focal_loss.labelled_backward(loss, grad_output)


# These mean the same in the whole family. ``soft_nms`` is one fork's own.
BY_NAME: Table = {
    "nms": nms,
    "ml_nms": ml_nms,
    "roi_align_forward": roi_align_forward,
    "roi_align_backward": roi_align_backward,
    "roi_pool_forward": roi_pool_forward,
    "roi_pool_backward": roi_pool_backward,
    "sigmoid_focalloss_forward": sigmoid_focalloss_forward,
    "sigmoid_focalloss_backward": sigmoid_focalloss_backward,
}
