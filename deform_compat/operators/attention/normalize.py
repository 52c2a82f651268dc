"""Reduces the other ways to ask for attention to the one that a call has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.arguments import MOST_POINTS, ArgumentTypeError, as_int, check_rank
from deform_compat.core.torch_state import is_recording, untraced, viewable
from deform_compat.operators.attention.call import AttentionCall


def normalize(
    tensors: Sequence[Any], options: Sequence[Any], validate: Callable[..., AttentionCall]
) -> tuple[AttentionCall, None]:
    (value, shapes, locations, weights), (points, skips_nan) = tensors, options
    if points is None:
        with untraced():
            points = _points_of(locations, weights)
        locations, weights = locations.flatten(3, 4), weights.flatten(3)
    elif isinstance(points, (list, tuple)):
        check_rank("locations", locations, "[batch, queries, heads, sum of points, 2]")
    else:
        raise ArgumentTypeError(f"points must list a count for each level, got {points!r}")
    shapes = shapes.long() if shapes.dtype == torch.int32 else shapes
    return validate((value, shapes, locations, weights), (points, skips_nan)), None


def flat_if_free(locations: Any, weights: Any, points: Any) -> tuple[Any, Any, Any]:
    """The usual form as the flat one, whose validation is remembered. It reads no memory."""
    usual = points is None and type(locations) is type(weights) is Tensor
    if not usual or is_recording() or not (locations.is_contiguous() and weights.is_contiguous()):
        return locations, weights, points
    points = _points_of(locations, weights)
    return viewable(locations).flatten(3, 4), viewable(weights).flatten(3), points


def _points_of(locations: Tensor, weights: Tensor) -> list[int]:
    check_rank("locations", locations, "[batch, queries, heads, levels, points, 2]")
    check_rank("weights", weights, "[batch, queries, heads, levels, points]")
    levels, points = int(locations.shape[3]), int(locations.shape[4])
    if weights.shape[3] != levels or weights.shape[4] != points:
        raise RuntimeError(
            f"weights has {weights.shape[3]} levels of {weights.shape[4]} points, but locations "
            f"has {levels} of {points}"
        )
    return [points] * as_int("the number of levels", levels, 0, MOST_POINTS)
