"""Attention in float64, one level at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.differentiation import transforms_suspended, untransformed
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.levels import read_levels
from deform_compat.operators.bilinear import bilinear

_OUTSIDE = -2.0  # A sample at this coordinate has no value and no slope.


class LevelPositions(NamedTuple):
    """One level's size, and where its samples lie, in pixels."""

    height: int
    width: int
    y: Tensor  # [N, heads, Q, points]
    x: Tensor


def level_positions(call: AttentionCall) -> Iterator[LevelPositions]:
    locations_by_level = call.locations.transpose(1, 2).split(list(call.points), dim=3)
    with transforms_suspended():
        sizes = read_levels(untransformed(call.spatial_shapes), call.value)
    for (height, width), locations in zip(sizes, locations_by_level):
        y = locations[..., 1] * height - 0.5
        x = locations[..., 0] * width - 0.5
        yield LevelPositions(height, width, y, x)


def reference(call: AttentionCall) -> Tensor:
    images, _, heads, depth = call.value.shape
    queries = call.locations.shape[1]
    weights_by_level = call.weights.transpose(1, 2).split(list(call.points), dim=3)
    total = call.value.new_zeros(images, heads, depth, queries)
    first_pixel = 0
    for level, weights in zip(level_positions(call), weights_by_level):
        end = first_pixel + level.height * level.width
        pixels = call.value[:, first_pixel:end].permute(0, 2, 3, 1)
        total = total + _attend(pixels, level, weights, call.skips_nan)
        first_pixel = end
    return total.permute(0, 3, 1, 2).flatten(2)


def _attend(pixels: Tensor, level: LevelPositions, weights: Tensor, skips_nan: bool) -> Tensor:
    """From one level's pixels as [N, heads, D, H * W], to its share as [N, heads, D, Q]."""
    height, width, y, x = level
    is_near = (y > -1) & (y < height) & (x > -1) & (x < width)  # It is False for NaN.
    nan_unless_finite = torch.where(y.isfinite() & x.isfinite(), 0.0, math.nan)
    y = torch.where(is_near, y, _OUTSIDE)
    x = torch.where(is_near, x, _OUTSIDE)
    samples = bilinear(pixels.unflatten(3, (height, width)), (y, x), zero_edge=True)
    weights = torch.where(is_near, weights, 0.0) if skips_nan else weights + nan_unless_finite
    return (samples * weights.unsqueeze(2)).sum(dim=4)
