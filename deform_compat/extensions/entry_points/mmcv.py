"""``mmcv._ext``: the deformable operators, and the others that common detectors call.

All but attention's forward write their results into buffers. mmcv_convolution.py has the
convolution.
"""

from __future__ import annotations

from torch import Tensor

from deform_compat.extensions import attention, detection, focal_loss, pooling
from deform_compat.extensions.attention import AttentionGradients, Levels, Samples
from deform_compat.extensions.detection import RoiAlign
from deform_compat.extensions.entry_points import deformable_detr, mmcv_convolution
from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point
from deform_compat.extensions.focal_loss import FocalLoss
from deform_compat.extensions.refusals import unsupported
from deform_compat.extensions.roi_pooling.aligned import Aligned
from deform_compat.extensions.roi_pooling.layout import PoolTensors

_AVERAGE = 1  # The value of ``pool_mode`` that stands for "avg".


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


@entry_point(Kind.FORWARD, results=("output",), is_compared=False)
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
    _check_pool_mode(pool_mode)
    options = RoiAlign((aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned)
    detection.roi_align_forward(input, rois, options, output)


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
    _check_pool_mode(pool_mode)
    options = RoiAlign((aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned)
    detection.roi_align_backward(grad_output, rois, options, grad_input)


def _unless_empty(tensor: Tensor) -> Tensor | None:
    """mmcv passes an empty vector for a tensor that is absent."""
    return None if getattr(tensor, "shape", None) == (0,) else tensor


def _check_pool_mode(pool_mode: int) -> None:
    if pool_mode != _AVERAGE:
        raise unsupported("mmcv's roi_align with pool_mode='max'")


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
}
