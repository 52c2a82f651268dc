"""NMS, the RoI operators and the focal loss of mmdet 1.x and 2.0, where each is its own extension.

Several of these share a name and a signature upstream, so detectors.py chooses among them. They
are not deformable operators, so a real build is trusted with them.
"""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deform_compat.core.arguments import check_tensors
from deform_compat.extensions.detection import (
    focal_loss,
    regions,
    roi_maxima,
    soft_suppression,
    suppression,
)
from deform_compat.extensions.detection.focal_loss import LabelledLoss
from deform_compat.extensions.detection.regions import RoiAlign
from deform_compat.extensions.detection.soft_suppression import SoftNms
from deform_compat.extensions.entry_points.facts import Kind, entry_point

_SUCCESS = 1  # What a function that fills buffers returns.


@entry_point(Kind.PLAIN, is_compared=False)
def nms_cpu(dets: Tensor, threshold: float) -> Tensor:
    """The kept indices in ascending order. An overlap at the threshold suppresses."""
    kept = suppression.nms(*_split(dets), threshold, offset=1, is_inclusive=True)
    return kept.sort().values


@entry_point(Kind.PLAIN, is_compared=False)
def nms_cuda(dets: Tensor, threshold: float) -> Tensor:
    """The kept indices in ascending order."""
    return suppression.nms(*_split(dets), threshold, offset=1).sort().values


@entry_point(Kind.PLAIN, is_compared=False)
def nms_since_2(dets: Tensor, threshold: float) -> Tensor:
    """The kept indices, best first. A box no longer includes its last pixel."""
    return suppression.nms(*_split(dets), threshold, offset=0)


@entry_point(Kind.PLAIN, is_compared=False)
def soft_nms_cython(
    boxes_in: NDArray[np.float32],
    iou_thr: float,
    method: int = 1,
    sigma: float = 0.5,
    min_score: float = 0.001,
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """The kept boxes with their new scores, and their indices."""
    boxes, scores = _split(torch.from_numpy(np.array(boxes_in)))
    options = SoftNms(method, iou_thr, sigma, min_score, offset=1, spares_the_apart=True)
    kept = soft_suppression.suppress(boxes, scores, options)
    return torch.column_stack([boxes[kept.indices], kept.scores]).numpy(), kept.indices.numpy()


@entry_point(Kind.PLAIN, is_compared=False)
def soft_nms(dets: Tensor, threshold: float, method: int, sigma: float, min_score: float) -> Tensor:
    """A row for each kept box: its corners, its new score and its index."""
    return _soft_nms(dets, SoftNms(method, threshold, sigma, min_score, offset=1))


@entry_point(Kind.PLAIN, is_compared=False)
def soft_nms_since_2(
    dets: Tensor, threshold: float, method: int, sigma: float, min_score: float
) -> Tensor:
    """A row for each kept box: its corners, its new score and its index."""
    return _soft_nms(dets, SoftNms(method, threshold, sigma, min_score, offset=0))


@entry_point(Kind.FORWARD, results=("output",), is_compared=False)
def roi_align_forward_v1(
    features: Tensor,
    rois: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sample_num: int,
    output: Tensor,
) -> int:
    options = RoiAlign((pooled_height, pooled_width), spatial_scale, sample_num, aligned=False)
    rois, options = regions.with_last_pixels(features, rois, options)
    regions.roi_align_forward(features, rois, options, output)
    return _SUCCESS


@entry_point(Kind.BACKWARD, results=("bottom_grad",), is_compared=False, is_differentiable=False)
def roi_align_backward_v1(
    top_grad: Tensor,
    rois: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sample_num: int,
    bottom_grad: Tensor,
) -> int:
    options = RoiAlign((pooled_height, pooled_width), spatial_scale, sample_num, aligned=False)
    rois, options = regions.with_last_pixels(bottom_grad, rois, options)
    regions.roi_align_backward(top_grad, rois, options, bottom_grad)
    return _SUCCESS


@entry_point(Kind.FORWARD, is_compared=False)
def roi_align_forward_v2(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    options = RoiAlign((pooled_height, pooled_width), spatial_scale, sampling_ratio, aligned)
    return regions.roi_align(input, rois, options)


@entry_point(Kind.BACKWARD, is_compared=False, is_differentiable=False)
def roi_align_backward_v2(
    grad: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    options = RoiAlign((pooled_height, pooled_width), spatial_scale, sampling_ratio, aligned)
    return regions.roi_align_gradient(grad, rois, options, (batch_size, channels, height, width))


@entry_point(Kind.FORWARD, results=("output",), tallies=("argmax",), is_compared=False)
def roi_pool_forward(
    features: Tensor,
    rois: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    output: Tensor,
    argmax: Tensor,
) -> int:
    size = (pooled_height, pooled_width)
    roi_maxima.pool_forward(features, rois, size, spatial_scale, output, argmax)
    return _SUCCESS


@entry_point(Kind.BACKWARD, results=("bottom_grad",), is_compared=False, is_differentiable=False)
def roi_pool_backward(
    top_grad: Tensor, rois: Tensor, argmax: Tensor, spatial_scale: float, bottom_grad: Tensor
) -> int:
    roi_maxima.pool_backward(top_grad, rois, argmax, bottom_grad)
    return _SUCCESS


# Before 2.0 the focal loss is maskrcnn-benchmark's. Since then the background is the last label.


@entry_point(Kind.FORWARD, is_compared=False)
def focal_loss_forward_since_2(
    logits: Tensor, targets: Tensor, num_classes: int, gamma: float, alpha: float
) -> Tensor:
    loss = LabelledLoss(logits, targets, num_classes, gamma, alpha, first_label=0)
    return focal_loss.labelled_forward(loss)


@entry_point(Kind.BACKWARD, is_compared=False, is_differentiable=False)
def focal_loss_backward_since_2(
    logits: Tensor, targets: Tensor, d_losses: Tensor, num_classes: int, gamma: float, alpha: float
) -> Tensor:
    loss = LabelledLoss(logits, targets, num_classes, gamma, alpha, first_label=0)
    return focal_loss.labelled_backward(loss, d_losses)


def _split(dets: Tensor) -> tuple[Tensor, Tensor]:
    """The boxes and the scores."""
    check_tensors(("dets",), (dets,))
    if dets.shape[1:] != (5,):
        raise RuntimeError(
            f"dets has shape {tuple(dets.shape)}, expected [count, 5]: left, top, right, bottom "
            f"and score"
        )
    return dets[:, :4], dets[:, 4]


def _soft_nms(dets: Tensor, options: SoftNms) -> Tensor:
    boxes, scores = _split(dets)
    kept = soft_suppression.suppress(boxes, scores, options)
    # The scores are float32 or better, and so is the result. A half type would round the indices.
    return torch.column_stack([boxes.detach()[kept.indices], kept.scores, kept.indices])
