"""A validated attention call, and its validation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import MOST_POINTS, as_int, check_dtypes, check_rank
from deform_compat.core.dtypes import dtype_name
from deform_compat.core.torch_state import example_sizes
from deform_compat.operators.attention.levels import VALUE_AXES, check_once
from deform_compat.operators.base import OPERATORS, Operator


class AttentionCall(NamedTuple):
    """Multi-scale deformable attention. A query's samples run through the levels in turn.

    ``spatial_shapes`` may hold anything, since reading it would wait for its device. A back end
    must stay in bounds whatever it holds, and give an error or NaN if it does not fit ``value``.
    """

    value: Tensor  # [N, S, heads, D]
    spatial_shapes: Tensor  # [levels, 2], int64, as (height, width)
    locations: Tensor  # [N, Q, heads, samples, 2], as (x, y) from 0 to 1
    weights: Tensor  # [N, Q, heads, samples]
    points: tuple[int, ...]  # each level's share of the samples
    skips_nan: bool  # the extensions' rule: a NaN location or an outside weight counts for nothing
    fast: bool = True
    training: bool = False

    @property
    def operator(self) -> Operator[Any]:
        return OPERATORS["deform_attention"]

    @property
    def input(self) -> Tensor:
        return self.value

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.value, self.spatial_shapes, self.locations, self.weights

    def with_tensors(self, tensors: Sequence[Any]) -> AttentionCall:
        return tuple.__new__(AttentionCall, (*tensors, *self[len(tensors) :]))

    @property
    def output_shape(self) -> tuple[int, int, int]:
        images, _, heads, depth = self.value.shape
        return images, self.locations.shape[1], heads * depth


def check_limits(tensors: Sequence[Any], options: Sequence[Any]) -> None:
    """In the flat form, or in the usual one with its axes of levels and points."""
    value, _, locations, _ = tensors
    if value.dim() == 4 and (known := example_sizes(value.shape[2:])):
        heads, depth = known
        as_int("the number of channels", heads * depth, 0)
    check_points(locations.shape[3:-1])


def check_points(axes: Sequence[int]) -> None:
    """``axes`` are the lengths of those along which one query's points lie."""
    if (known := example_sizes(axes)) and max(*known, math.prod(known)) > MOST_POINTS:
        counts = " x ".join(map(str, known))
        raise RuntimeError(f"a query's points must be at most {MOST_POINTS} in all, got {counts}")


def validate(tensors: Sequence[Any], options: Sequence[Any], sizes: bool = True) -> AttentionCall:
    value, shapes, locations, weights = tensors
    counts, skips_nan = options
    check_rank("value", value, VALUE_AXES)
    check_rank("locations", locations, "[batch, queries, heads, sum of points, 2]")
    check_rank("weights", weights, "[batch, queries, heads, sum of points]")
    check_dtypes(("value", "locations", "weights"), (value, locations, weights))
    if shapes.dim() != 2 or shapes.shape[1] != 2 or shapes.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(
            f"spatial_shapes must hold an integer (height, width) for each level, got "
            f"{dtype_name(shapes.dtype)} values in shape {tuple(shapes.shape)}"
        )
    points = tuple([as_int("points", count, 0, MOST_POINTS) for count in counts])
    if len(points) != shapes.shape[0]:
        raise RuntimeError(
            f"spatial_shapes has {shapes.shape[0]} levels, but locations or points have "
            f"{len(points)}"
        )
    samples = as_int("the sum of points", sum(points), 1, MOST_POINTS)
    if tuple(locations.shape[2:]) != (value.shape[2], samples, 2):
        raise RuntimeError(
            f"locations ends in the sizes {tuple(locations.shape[2:])}, expected value's "
            f"{value.shape[2]} heads, {samples} points in all, and 2 for x and y"
        )
    if tuple(weights.shape[2:]) != (value.shape[2], samples):
        raise _weights_mismatch(weights, locations)
    if sizes:
        _check_sizes(value, shapes, locations, weights)
    return AttentionCall(value, shapes, locations, weights, points, skips_nan, True, False)


def _check_sizes(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> None:
    known = example_sizes([value.shape[0], *locations.shape[:2], *weights.shape[:2]])
    if known is None:
        return
    images, located_images, queries, weighted_images, weighted_queries = known
    if weighted_images != located_images or weighted_queries != queries:
        raise _weights_mismatch(weights, locations)
    if located_images != images:
        raise RuntimeError(
            f"invalid batch size of locations: got {located_images}, value has {images}"
        )
    check_once(shapes, value)


def _weights_mismatch(weights: Tensor, locations: Tensor) -> RuntimeError:
    return RuntimeError(
        f"weights needs one value for each location, but their shapes are {tuple(weights.shape)} "
        f"and {tuple(locations.shape)}"
    )
