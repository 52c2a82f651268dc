"""Soft-NMS, which lowers the score of a box that overlaps a better one. It is a loop in NumPy."""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import hidden_from_dynamo
from deform_compat.extensions.detection.suppression import as_float32, check_scored_boxes


class Decay(enum.IntEnum):
    """What a score is multiplied by, when its box overlaps a better one. All projects agree."""

    NAIVE = 0  # By 0, past the threshold.
    LINEAR = 1  # By 1 - overlap, past the threshold.
    GAUSSIAN = 2  # By exp(-overlap ** 2 / sigma), whatever the threshold.


class SoftNms(NamedTuple):
    method: int  # A value of ``Decay``.
    iou_threshold: float
    sigma: float
    min_score: float  # A box is dropped once its score is below this.
    offset: int  # This is added to each box's width and height.
    is_inclusive: bool = False  # Whether an overlap that equals the threshold is past it.
    spares_the_apart: bool = False  # Whether a low score is kept until a better box touches it.


class Kept(NamedTuple):
    """The boxes that soft-NMS keeps, best first."""

    indices: Tensor
    scores: Tensor  # As they are after the decay.


@hidden_from_dynamo  # It would trace the loop, and compile its steps again for each length.
def suppress(boxes: Tensor, scores: Tensor, options: SoftNms) -> Kept:
    """Takes the best box, lowers the scores of the rest by their overlap with it, and repeats."""
    check_scored_boxes(boxes, scores)
    _check_options(options)
    dtype = working_dtype(torch.promote_types(boxes.dtype, scores.dtype))
    table = torch.cat([boxes.T, scores[None]]).detach().cpu().to(dtype).numpy()
    with np.errstate(all="ignore"):  # Two boxes with no area overlap by NaN, as they do upstream.
        indices = _decay_in_place(table, options)
    return Kept(
        torch.from_numpy(indices).to(boxes.device),
        torch.from_numpy(table[4, : len(indices)]).to(boxes.device),
    )


def _check_options(options: SoftNms) -> None:
    if options.method not in list(Decay):
        raise RuntimeError(
            f"method must be 0 (naive), 1 (linear) or 2 (Gaussian), got {options.method!r}"
        )
    if options.method == Decay.GAUSSIAN and not options.sigma > 0:
        raise RuntimeError(f"sigma must be positive, got {options.sigma}")


def _decay_in_place(table: NDArray[np.floating], options: SoftNms) -> NDArray[np.int64]:
    """Moves the kept boxes to the front of the table, and gives their indices.

    The table has a column for each box: left, top, right, bottom and score. Columns move as they
    do upstream, since their order decides between equal scores.
    """
    indices = np.arange(table.shape[1], dtype=np.int64)
    min_score = as_float32(options.min_score)
    done = 0
    end = len(indices)
    while done < end:
        best = done + _place_of_best(table[4, done:end])
        table[:, [done, best]] = table[:, [best, done]]
        indices[[done, best]] = indices[[best, done]]
        box = table[:, done]
        done += 1
        rest = table[:, done:end]
        overlaps = _overlaps(box, rest, options.offset)
        rest[4] *= _weights(overlaps, options)
        is_dropped = rest[4] < min_score
        if options.spares_the_apart:
            is_dropped &= overlaps > 0
        # The last survivor fills the first hole, and so on.
        left = len(is_dropped) - np.count_nonzero(is_dropped)
        holes = done + np.flatnonzero(is_dropped[:left])
        fillers = done + left + np.flatnonzero(~is_dropped[left:])[::-1]
        table[:, holes] = table[:, fillers]
        indices[holes] = indices[fillers]
        end = done + int(left)
    return indices[:end]


def _place_of_best(scores: NDArray[np.floating]) -> int:
    """The first of the highest. Upstream takes a NaN only when it is in front."""
    place = scores.argmax()
    return int(np.nanargmax(scores) if place > 0 and np.isnan(scores[place]) else place)


def _overlaps(
    box: NDArray[np.floating], others: NDArray[np.floating], offset: int
) -> NDArray[np.floating]:
    """The intersection over the union, of one column with each of the others."""
    widths = np.minimum(box[2], others[2]) - np.maximum(box[0], others[0]) + offset
    heights = np.minimum(box[3], others[3]) - np.maximum(box[1], others[1]) + offset
    shared = np.maximum(widths, 0) * np.maximum(heights, 0)
    unions = _areas(box[:, None], offset) + _areas(others, offset) - shared
    overlaps: NDArray[np.floating] = shared / unions
    return overlaps


def _areas(table: NDArray[np.floating], offset: int) -> NDArray[np.floating]:
    areas: NDArray[np.floating] = (table[2] - table[0] + offset) * (table[3] - table[1] + offset)
    return areas


def _weights(overlaps: NDArray[np.floating], options: SoftNms) -> NDArray[np.floating]:
    if options.method == Decay.GAUSSIAN:
        return np.exp(-(overlaps * overlaps) / as_float32(options.sigma))
    threshold = as_float32(options.iou_threshold)
    is_past = overlaps >= threshold if options.is_inclusive else overlaps > threshold
    lowered = 1 - overlaps if options.method == Decay.LINEAR else np.zeros_like(overlaps)
    return np.where(is_past, lowered, 1)
