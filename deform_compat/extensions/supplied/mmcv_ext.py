"""``mmcv._ext``: the deformable convolutions, ``nms`` and ``roi_align``."""

from collections.abc import Callable
from typing import NoReturn

from deform_compat.extensions.adapters import WIDTH_FIRST, WINDOW, define, refusing
from deform_compat.extensions.convolution import backward_into_buffers, forward
from deform_compat.extensions.detection import nms as nms
from deform_compat.extensions.detection import roi_align_backward, roi_align_forward

_V1 = f"{WIDTH_FIRST} group deformable_group"
_V2 = f"{WINDOW} group deformable_group with_bias"
_ROI = "aligned_height aligned_width spatial_scale sampling_ratio pool_mode aligned"

define(
    globals(),
    deform_conv_forward=(forward, f"input weight offset output columns ones {_V1} im2col_step"),
    deform_conv_backward_input=(
        backward_into_buffers,
        f"input offset gradOutput gradInput gradOffset weight columns {_V1} im2col_step",
    ),
    deform_conv_backward_parameters=(
        backward_into_buffers,
        f"input offset gradOutput gradWeight columns ones {_V1} scale? im2col_step?",
    ),
    modulated_deform_conv_forward=(
        forward,
        f"input weight bias ones offset mask output columns {_V2}",
    ),
    modulated_deform_conv_backward=(
        backward_into_buffers,
        "input weight bias ones offset mask columns "
        f"grad_input grad_weight grad_bias grad_offset grad_mask grad_output {_V2}",
    ),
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
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return refusing(f"mmcv's operator {name}")
