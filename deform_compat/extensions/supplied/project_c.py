"""A project's own ``_C``, such as AdelaiDet's or maskrcnn-benchmark's, with other operators."""

from typing import Any

import torch
from torch import Tensor

from deform_compat.extensions import common, detection
from deform_compat.extensions.adapters import define, refusing

_POOLED = "spatial_scale aligned_height aligned_width"

define(
    globals(),
    **common.ROWS,
    roi_align_forward=(detection.unaligned_forward, f"input rois {_POOLED} sampling_ratio"),
    roi_align_backward=(
        detection.unaligned_backward,
        f"grad_output rois {_POOLED} batch channels height width sampling_ratio",
    ),
    roi_pool_forward=(detection.roi_pool_forward, f"input rois {_POOLED}"),
    roi_pool_backward=(
        detection.roi_pool_backward,
        f"grad_output input rois argmax {_POOLED} batch channels height width",
    ),
    sigmoid_focalloss_forward=(detection.focal_from_one, "input target classes gamma alpha"),
    sigmoid_focalloss_backward=(
        detection.focal_from_one,
        "input target grad_output classes gamma alpha",
    ),
)


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    return detection.nms(boxes, scores, threshold, offset=1).sort().values


def ml_nms(boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    each = [(labels == label).nonzero().flatten() for label in labels.unique()]
    kept = [chosen[nms(boxes[chosen], scores[chosen], threshold)] for chosen in each]
    return torch.cat([labels.new_zeros(0, dtype=torch.int64), *kept]).sort().values


def __getattr__(name: str) -> Any:
    return refusing(__name__, name)
