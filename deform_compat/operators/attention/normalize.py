"""Reduces the other ways to ask for attention to the one that a call has.

In the usual form, locations and weights have an axis of levels and an axis of points. A call has
the flat form, with one axis for both, since levels may differ in their numbers of points.
"""

import torch
from torch import Tensor

from deform_compat.core.arguments import MOST_POINTS, ArgumentTypeError, as_int, check_rank
from deform_compat.core.tensor_kinds import viewable
from deform_compat.core.torch_state import is_recording, untraced
from deform_compat.operators.attention.call import AttentionOptions, AttentionTensors


def normalize(
    tensors: AttentionTensors, options: AttentionOptions
) -> tuple[AttentionTensors, AttentionOptions]:
    if options.points is None:
        tensors, options = _flattened(tensors, options)
    elif isinstance(options.points, (list, tuple)):
        check_rank("locations", tensors.locations, "[batch, queries, heads, sum of points, 2]")
    else:
        raise ArgumentTypeError(f"points must list a count for each level, got {options.points!r}")
    value, shapes, locations, weights = tensors
    if shapes.dtype == torch.int32:
        shapes = shapes.long()
    return AttentionTensors(value, shapes, locations, weights), options


def flat_if_free(
    tensors: AttentionTensors, options: AttentionOptions
) -> tuple[AttentionTensors, AttentionOptions]:
    """Flattens ahead of validation, if that copies nothing.

    Only a call that ``normalize`` leaves as it is can be remembered, and skip validation next time.
    """
    if options.points is not None or is_recording():
        return tensors, options
    for tensor in (tensors.locations, tensors.weights):
        if type(tensor) is not Tensor or not tensor.is_contiguous():
            return tensors, options
    return _flattened(tensors, options)


def _flattened(
    tensors: AttentionTensors, options: AttentionOptions
) -> tuple[AttentionTensors, AttentionOptions]:
    value, shapes, locations, weights = tensors
    with untraced():
        points = _points_of(locations, weights)
    locations = viewable(locations).flatten(3, 4)
    weights = viewable(weights).flatten(3)
    flat = AttentionTensors(value, shapes, locations, weights)
    return flat, AttentionOptions(points, options.skips_nan)


def _points_of(locations: Tensor, weights: Tensor) -> list[int]:
    check_rank("locations", locations, "[batch, queries, heads, levels, points, 2]")
    check_rank("weights", weights, "[batch, queries, heads, levels, points]")
    levels = int(locations.shape[3])
    points = int(locations.shape[4])
    if weights.shape[3] != levels or weights.shape[4] != points:
        raise RuntimeError(
            f"weights has {weights.shape[3]} levels of {weights.shape[4]} points, but locations "
            f"has {levels} of {points}"
        )
    return [points] * as_int("the number of levels", levels, 0, MOST_POINTS)
