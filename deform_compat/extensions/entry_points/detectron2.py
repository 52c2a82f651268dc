"""What detectron2's ``_C`` binds beside its convolution.

Once ``_C`` imports, detectron2 reports on its compilers and evaluates with ``COCOeval_opt``. That
class calls C++ copies of two steps of pycocotools' ``COCOeval``, so we hand those steps back to the
original. detectron2 needs pycocotools anyway, whereas we import it only when they are called.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from deform_compat.extensions.entry_points.facts import Table

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from pycocotools.cocoeval import COCOeval, Params

_Item = TypeVar("_Item")
_ByImageAndCategory = Sequence[Sequence[_Item]]


class InstanceAnnotation(NamedTuple):
    """An object of the ground truth, or a detection."""

    id: int
    score: float
    area: float
    is_crowd: bool
    ignore: bool


class ImageEvaluation(NamedTuple):
    """The matches in one image, for one category and one range of areas."""

    matches: dict[str, object] | None = None  # It is None if there was nothing to match.


def evaluate_images(
    area_ranges: Sequence[Sequence[float]],
    max_detections: int,
    iou_thresholds: Sequence[float],
    ious: _ByImageAndCategory[ArrayLike],
    ground_truths: _ByImageAndCategory[Sequence[InstanceAnnotation]],
    detections: _ByImageAndCategory[Sequence[InstanceAnnotation]],
) -> list[ImageEvaluation]:
    """The results run through the categories, then the ranges, and fastest through the images."""
    images = len(ious)
    categories = len(ious[0]) if images else 0
    for given in (ious, ground_truths, detections):
        if [len(of_an_image) for of_an_image in given] != [categories] * images:
            raise RuntimeError(
                f"the IoUs, the ground truths and the detections must each list {images} images "
                f"of {categories} categories"
            )

    evaluator = _new_evaluator()
    evaluator.params.iouThrs = iou_thresholds
    for image in range(images):
        for category in range(categories):
            key = (image, category)
            evaluator.ious[key] = np.asarray(ious[image][category])
            evaluator._gts[key] = _as_dicts(ground_truths[image][category])
            evaluator._dts[key] = _as_dicts(detections[image][category])
    return [
        ImageEvaluation(evaluator.evaluateImg(image, category, area_range, max_detections))
        for category in range(categories)
        for area_range in area_ranges
        for image in range(images)
    ]


def accumulate(params: Params, evaluations: Sequence[ImageEvaluation]) -> dict[str, object]:
    """The precision, the recall and the scores, as in ``COCOeval.eval``."""
    categories = len(params.catIds) if params.useCats else 1
    expected = categories * len(params.areaRng) * len(params.imgIds)
    if len(evaluations) != expected:
        raise RuntimeError(
            f"got {len(evaluations)} evaluations, expected {expected}: one for each category, "
            f"range of areas and image in params"
        )

    evaluator = _new_evaluator()
    evaluator.params = copy.copy(params)  # Without ``useCats``, pycocotools overwrites ``catIds``.
    evaluator._paramsEval = params
    evaluator.evalImgs = [evaluation.matches for evaluation in evaluations]
    evaluator.accumulate()
    return {**evaluator.eval, "params": params}


def _new_evaluator() -> COCOeval:
    """It has no data set, and its type does not matter, since the IoUs are given."""
    from pycocotools.cocoeval import COCOeval

    return COCOeval(iouType="bbox")


def _as_dicts(instances: Sequence[InstanceAnnotation]) -> list[dict[str, float]]:
    return [
        {
            "id": instance.id,
            "score": instance.score,
            "area": instance.area,
            "iscrowd": instance.is_crowd,
            "ignore": instance.ignore,
        }
        for instance in instances
    ]


def get_compiler_version() -> str:
    return "none: deform_compat supplies detectron2._C"


def get_cuda_version() -> str:
    return "not available"  # A build without CUDA says this.


def has_cuda() -> bool:
    """Whether it was compiled for CUDA. If so, detectron2 would look for GPU code in its file."""
    return False


# None of these takes a tensor, so they go into the module as they are.
BY_NAME: Table = {
    "get_compiler_version": get_compiler_version,
    "get_cuda_version": get_cuda_version,
    "has_cuda": has_cuda,
    "InstanceAnnotation": InstanceAnnotation,
    "ImageEvaluation": ImageEvaluation,
    "COCOevalEvaluateImages": evaluate_images,
    "COCOevalAccumulate": accumulate,
}
