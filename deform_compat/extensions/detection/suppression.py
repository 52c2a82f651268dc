"""Non-maximum suppression, on torchvision's kernel."""

import math

import torch
from torch import Tensor

from deform_compat.core.arguments import (
    check_tensors,
)
from deform_compat.core.torch_state import untraced
from deform_compat.extensions.detection.devices import for_torchvision

_FLOAT32_DIGITS = 24  # In binary.


def nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int, is_inclusive: bool = False
) -> Tensor:
    """The kept indices, best first.

    Args:
        offset: what is added to each box's width and height.
        is_inclusive: whether an overlap that equals the threshold suppresses too.
    """
    import torchvision

    check_scored_boxes(boxes, scores)
    corners, scores = for_torchvision("nms", boxes, scores)
    if offset:
        corners = torch.cat([corners[:, :2], corners[:, 2:] + offset], dim=1)
    threshold = as_float32(iou_threshold)
    if is_inclusive:
        # Only the CPU's kernel compares in float64, where the next lower number is told apart.
        corners, scores = corners.cpu(), scores.cpu()
        threshold = math.nextafter(threshold, -math.inf)
    kept: Tensor = torchvision.ops.nms(corners, scores, threshold)
    return kept.to(boxes.device)


def check_scored_boxes(boxes: Tensor, scores: Tensor) -> None:
    check_tensors(("boxes", "scores"), (boxes, scores))
    with untraced():
        if boxes.shape[1:] != (4,) or scores.shape != boxes.shape[:1]:
            raise RuntimeError(
                f"boxes and scores have shapes {tuple(boxes.shape)} and {tuple(scores.shape)}, "
                f"expected [count, 4] and [count]"
            )


def as_float32(number: float) -> float:
    """Upstream's thresholds are float32, so an overlap of 3 / 10 does not exceed one of 0.3.

    ``torch.compile`` folds this arithmetic, where a NumPy scalar would break its graph.
    """
    if not math.isfinite(number):
        return float(number)
    fraction, exponent = math.frexp(number)
    return math.ldexp(round(fraction * 2**_FLOAT32_DIGITS), exponent - _FLOAT32_DIGITS)
