"""``mmcv._ext``: the deformable operators, and the others that common detectors call."""

from collections.abc import Callable
from typing import NoReturn

from deform_compat.extensions import attention, pooling
from deform_compat.extensions.adapters import define, refusing
from deform_compat.extensions.convolution import BUFFERED
from deform_compat.extensions.detection import focal_loss, roi_align_backward, roi_align_forward
from deform_compat.extensions.detection import nms as nms

_ROI = "aligned_height aligned_width spatial_scale sampling_ratio pool_mode aligned"
_POOL = "pooled_height pooled_width spatial_scale sampling_ratio gamma"

define(
    globals(),
    **BUFFERED,
    ms_deform_attn_forward=attention.FORWARD,
    ms_deform_attn_backward=(
        attention.backward_into_buffers,
        f"{attention.ARGUMENTS} grad_output grad_value grad_sampling_loc grad_attn_weight "
        "im2col_step",
    ),
    deform_roi_pool_forward=(pooling.mmcv_forward, f"input rois offset output {_POOL}"),
    deform_roi_pool_backward=(
        pooling.mmcv_backward,
        f"grad_output input rois offset grad_input grad_offset {_POOL}",
    ),
    sigmoid_focal_loss_forward=(focal_loss, "input target weight output gamma alpha"),
    sigmoid_focal_loss_backward=(focal_loss, "input target weight grad_input gamma alpha"),
    roi_align_forward=(roi_align_forward, f"input rois output argmax_y argmax_x {_ROI}"),
    roi_align_backward=(
        roi_align_backward,
        f"grad_output rois argmax_y argmax_x grad_input {_ROI}",
    ),
)


def get_compiler_version() -> str:
    return "none (deform_compat supplies mmcv._ext)"


def get_compiling_cuda_version() -> str:
    return "not available"


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """mmcv asserts at import that all of its operators exist, and each release has more."""
    return refusing(__name__, name)
