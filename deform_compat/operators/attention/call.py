"""Attention's arguments, its validated call, and the validation between them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import MOST_POINTS, as_int, check_dtypes, check_rank
from deform_compat.core.dtypes import dtype_name
from deform_compat.core.torch_state import example_sizes
from deform_compat.operators.attention.levels import VALUE_AXES, check_once
from deform_compat.operators.base import OPERATORS, AnyOperator


class AttentionTensors(NamedTuple):
    """``deform_attention`` gives their shapes."""

    value: Tensor
    spatial_shapes: Tensor
    locations: Tensor
    weights: Tensor


class AttentionOptions(NamedTuple):
    # Each level's number of points. With None, the tensors have axes for levels and for points.
    points: Sequence[int] | None
    # The extensions' rule: a sample counts for nothing if its location is NaN, and so does the
    # weight of a sample outside its level. Without this, a NaN shows, as it does in grid_sample.
    skips_nan: bool


class AttentionCall(NamedTuple):
    """Multi-scale deformable attention. A query's samples run through the levels in turn.

    ``spatial_shapes`` may hold anything, since reading it would wait for its device. A back end
    must stay in bounds whatever it holds, and give an error or NaN if it does not fit ``value``.
    """

    value: Tensor  # [N, S, heads, D]
    spatial_shapes: Tensor  # [levels, 2], int64, as (height, width)
    locations: Tensor  # [N, Q, heads, samples, 2], as (x, y) from 0 to 1
    weights: Tensor  # [N, Q, heads, samples]
    points: tuple[int, ...]  # Each level's share of the samples.
    skips_nan: bool  # See AttentionOptions.
    fast: bool = True
    training: bool = False

    @property
    def operator(self) -> AnyOperator:
        return OPERATORS["deform_attention"]

    @property
    def input(self) -> Tensor:
        return self.value

    @property
    def tensors(self) -> AttentionTensors:
        return AttentionTensors(self.value, self.spatial_shapes, self.locations, self.weights)

    def with_tensors(self, tensors: Iterable[Tensor | None]) -> AttentionCall:
        rest = (self.points, self.skips_nan, self.fast, self.training)
        return AttentionCall._make((*tensors, *rest))

    @property
    def output_shape(self) -> tuple[int, int, int]:
        images, _, heads, depth = self.value.shape
        return images, self.locations.shape[1], heads * depth


def check_limits(tensors: AttentionTensors) -> None:
    """For the flat form, and for the usual one with its axes of levels and points."""
    value = tensors.value
    if value.dim() == 4 and (known := example_sizes(value.shape[2:])):
        heads, depth = known
        as_int("the number of channels", heads * depth, minimum=0)
    check_points(tensors.locations.shape[3:-1])  # The axes between the heads and (x, y).


def check_points(axes: Sequence[int]) -> None:
    """``axes`` has the length of each axis along which one query's points lie."""
    known = example_sizes(axes)
    # Each length is checked too, since an axis of 0 would hide the others in the product.
    if known and max(*known, math.prod(known)) > MOST_POINTS:
        counts = " x ".join(map(str, known))
        raise RuntimeError(f"a query's points must be at most {MOST_POINTS} in all, got {counts}")


def validate(
    tensors: AttentionTensors, options: AttentionOptions, sizes: bool = True
) -> AttentionCall:
    """It takes the flat form, in which ``options.points`` is given."""
    value, shapes, locations, weights = tensors
    check_rank("value", value, VALUE_AXES)
    check_rank("locations", locations, "[batch, queries, heads, sum of points, 2]")
    check_rank("weights", weights, "[batch, queries, heads, sum of points]")
    check_dtypes(("value", "locations", "weights"), (value, locations, weights))
    if shapes.dim() != 2 or shapes.shape[1] != 2 or shapes.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(
            f"spatial_shapes must hold an integer (height, width) for each level, got "
            f"{dtype_name(shapes.dtype)} values in shape {tuple(shapes.shape)}"
        )
    points = tuple([as_int("points", count, 0, MOST_POINTS) for count in options.points or ()])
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
        _check_sizes(tensors)
    return AttentionCall(
        value=value,
        spatial_shapes=shapes,
        locations=locations,
        weights=weights,
        points=points,
        skips_nan=options.skips_nan,
        fast=True,
        training=False,
    )


def _check_sizes(tensors: AttentionTensors) -> None:
    value, shapes, locations, weights = tensors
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
