"""Attention in float64, one level at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from deform_compat.core.torch_state import transforms_suspended, untransformed
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.levels import read_levels
from deform_compat.operators.bilinear import bilinear


def level_positions(call: AttentionCall) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """Each level's height and width, and its samples' y and x as [N, heads, Q, points]."""
    by_level = call.locations.transpose(1, 2).split(list(call.points), dim=3)
    with transforms_suspended():
        levels = read_levels(untransformed(call.spatial_shapes), call.value)
    for (height, width), part in zip(levels, by_level):
        yield height, width, part[..., 1] * height - 0.5, part[..., 0] * width - 0.5


def reference(call: AttentionCall) -> Tensor:
    images, _, heads, depth = call.value.shape
    weights = call.weights.transpose(1, 2).split(list(call.points), dim=3)
    total, first = call.value.new_zeros(images, heads, depth, call.locations.shape[1]), 0
    for (height, width, y, x), weight in zip(level_positions(call), weights):
        image = call.value[:, first : first + height * width].permute(0, 2, 3, 1)
        first += height * width
        counts = (y > -1) & (y < height) & (x > -1) & (x < width)  # NaN does not
        undefined = torch.where(y.isfinite() & x.isfinite(), 0.0, math.nan)
        y, x = torch.where(counts, y, -2.0), torch.where(counts, x, -2.0)
        samples = bilinear(image.unflatten(3, (height, width)), (y, x), zero_edge=True)
        weight = torch.where(counts, weight, 0.0) if call.skips_nan else weight + undefined
        total = total + (samples * weight.unsqueeze(2)).sum(dim=4)
    return total.permute(0, 3, 1, 2).flatten(2)
