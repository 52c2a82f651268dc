"""A project's own ``_C``, such as AdelaiDet's or maskrcnn-benchmark's, with other operators too."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from deform_compat.extensions import detection
from deform_compat.extensions.entry_points import catalogue, maskrcnn_benchmark
from deform_compat.extensions.entry_points.exposing import expose_all
from deform_compat.extensions.refusals import refusing

expose_all(globals(), *catalogue.DEFORMABLE)
expose_all(globals(), maskrcnn_benchmark.BY_NAME)


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """The kept indices, in ascending order. A box includes its last pixel."""
    return detection.nms(boxes, scores, threshold, offset=1).sort().values


def ml_nms(boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """``nms`` within each label."""
    kept = [labels.new_zeros(0, dtype=torch.int64)]  # ``cat`` needs a tensor, even with no boxes.
    for label in labels.unique():
        chosen = (labels == label).nonzero().flatten()
        kept.append(chosen[nms(boxes[chosen], scores[chosen], threshold)])
    return torch.cat(kept).sort().values


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """These projects look up all of their operators at import, though a model calls only a few."""
    return refusing(__name__, name)
