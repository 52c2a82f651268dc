"""``mmcv._ext``: the deformable operators, and the others that common detectors call.

Most write their results into buffers. mmcv_convolution.py has the convolution.
"""

from __future__ import annotations

from torch import Tensor

from deform_compat.core.arguments import check_like
from deform_compat.extensions import attention, pooling
from deform_compat.extensions.attention import AttentionGradients, Levels, Samples
from deform_compat.extensions.detection import (
    focal_loss,
    regions,
    roi_maxima,
    soft_suppression,
    suppression,
)
from deform_compat.extensions.detection.focal_loss import FocalLoss
from deform_compat.extensions.detection.regions import RoiAlign
from deform_compat.extensions.detection.roi_maxima import Places
from deform_compat.extensions.detection.soft_suppression import SoftNms
from deform_compat.extensions.entry_points import compiling_info, deformable_detr, mmcv_convolution
from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point
from deform_compat.extensions.roi_pooling.aligned import Aligned
from deform_compat.extensions.roi_pooling.layout import PoolTensors

# The values of ``pool_mode``.
_MAXIMUM = 0
_AVERAGE = 1


@entry_point(
    Kind.BACKWARD,
    results=("grad_value", "grad_sampling_loc", "grad_attn_weight"),
    locations=("sampling_locations",),
)
def attention_backward_without_starts(
    value: Tensor,
    value_spatial_shapes: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int,
) -> None:
    levels = Levels(value, value_spatial_shapes, starts=None)
    samples = Samples(sampling_locations, attention_weights)
    buffers = AttentionGradients(grad_value, grad_sampling_loc, grad_attn_weight)
    attention.backward_into_buffers(levels, samples, grad_output, buffers)


@entry_point(
    Kind.BACKWARD,
    results=("grad_value", "grad_sampling_loc", "grad_attn_weight"),
    locations=("sampling_locations",),
)
def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int,
) -> None:
    levels = Levels(value, value_spatial_shapes, value_level_start_index)
    samples = Samples(sampling_locations, attention_weights)
    buffers = AttentionGradients(grad_value, grad_sampling_loc, grad_attn_weight)
    attention.backward_into_buffers(levels, samples, grad_output, buffers)


@entry_point(Kind.FORWARD, results=("output",), boxes=("rois",))
def deform_roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    options = Aligned((pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma)
    pooling.aligned_forward(PoolTensors(input, rois, _unless_empty(offset)), options, output)


# It is not compared, since upstream's offset gradient differs from ours at a map's edge.
@entry_point(
    Kind.BACKWARD, results=("grad_input", "grad_offset"), is_compared=False, is_differentiable=False
)
def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    options = Aligned((pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma)
    tensors = PoolTensors(input, rois, _unless_empty(offset))
    pooling.aligned_backward(tensors, options, grad_output, grad_input, grad_offset)


# The rest are not deformable operators, so a real build's are not tried.


@entry_point(Kind.FORWARD, results=("output",), is_compared=False)
def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    loss = FocalLoss(input, target, _unless_empty(weight), gamma, alpha)
    focal_loss.forward_into_buffer(loss, output)


@entry_point(Kind.BACKWARD, results=("grad_input",), is_compared=False, is_differentiable=False)
def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    loss = FocalLoss(input, target, _unless_empty(weight), gamma, alpha)
    focal_loss.backward_into_buffer(loss, grad_input)


@entry_point(Kind.FORWARD, results=("output",), tallies=("argmax_y", "argmax_x"), is_compared=False)
def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    options = RoiAlign((aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned)
    if _is_maximum(pool_mode):
        roi_maxima.align_forward(input, rois, options, output, Places(argmax_y, argmax_x))
    else:
        regions.roi_align_forward(input, rois, options, output)


@entry_point(Kind.BACKWARD, results=("grad_input",), is_compared=False, is_differentiable=False)
def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    options = RoiAlign((aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned)
    if _is_maximum(pool_mode):
        places = Places(argmax_y, argmax_x)
        roi_maxima.align_backward(grad_output, rois, options, places, grad_input)
    else:
        regions.roi_align_backward(grad_output, rois, options, grad_input)


@entry_point(Kind.FORWARD, results=("output",), tallies=("argmax",), is_compared=False)
def roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    size = (pooled_height, pooled_width)
    roi_maxima.pool_forward(input, rois, size, spatial_scale, output, argmax)


@entry_point(Kind.BACKWARD, results=("grad_input",), is_compared=False, is_differentiable=False)
def roi_pool_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax: Tensor,
    grad_input: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    roi_maxima.pool_backward(grad_output, rois, argmax, grad_input)


@entry_point(Kind.PLAIN, is_compared=False)
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """The kept indices, best first."""
    return suppression.nms(boxes, scores, iou_threshold, offset)


@entry_point(Kind.PLAIN, results=("dets",), is_compared=False)
def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """The kept indices, best first. Their boxes and new scores go to the top of ``dets``."""
    suppression.check_scored_boxes(boxes, scores)
    check_like("dets", dets, boxes, (boxes.shape[0], 5))
    options = SoftNms(method, iou_threshold, sigma, min_score, offset, is_inclusive=True)
    kept = soft_suppression.suppress(boxes, scores, options)
    dets[: len(kept.indices), :4] = boxes.detach()[kept.indices]
    dets[: len(kept.indices), 4] = kept.scores
    return kept.indices


def _unless_empty(tensor: Tensor) -> Tensor | None:
    """mmcv passes an empty vector for a tensor that is absent."""
    return None if getattr(tensor, "shape", None) == (0,) else tensor


def _is_maximum(pool_mode: int) -> bool:
    if pool_mode not in (_MAXIMUM, _AVERAGE):
        raise RuntimeError(f"pool_mode must be 0 (max) or 1 (avg), got {pool_mode!r}")
    return pool_mode == _MAXIMUM


DEFORMABLE: Table = {
    **mmcv_convolution.BY_NAME,
    "ms_deform_attn_forward": deformable_detr.ms_deform_attn_forward,
    "ms_deform_attn_backward": ms_deform_attn_backward,
    "deform_roi_pool_forward": deform_roi_pool_forward,
    "deform_roi_pool_backward": deform_roi_pool_backward,
}
WITHOUT_STARTS: Table = {
    "ms_deform_attn_forward": deformable_detr.forward_without_starts,
    "ms_deform_attn_backward": attention_backward_without_starts,
}
BY_NAME: Table = {
    **DEFORMABLE,
    "sigmoid_focal_loss_forward": sigmoid_focal_loss_forward,
    "sigmoid_focal_loss_backward": sigmoid_focal_loss_backward,
    "roi_align_forward": roi_align_forward,
    "roi_align_backward": roi_align_backward,
    "roi_pool_forward": roi_pool_forward,
    "roi_pool_backward": roi_pool_backward,
    "nms": nms,
    "softnms": softnms,
    **compiling_info.BY_NAME,
}
