"""Attention on ``grid_sample``, under our rules for NaN and for a level's edge."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import Sizes
from deform_compat.core.cutting import split
from deform_compat.core.device import device_of
from deform_compat.core.dtypes import working_dtype
from deform_compat.grid_sample.base import OUTSIDE, GridSampleBackend, Operands, by_group, by_output
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.levels import is_uploaded, read_levels
from deform_compat.operators.attention.samples import PROBES
from deform_compat.operators.base import Gradients


class _Constants(NamedTuple):
    """They are kept on the device, since a copy to it would wait for it."""

    reach: Tensor  # [samples, 2]: how far from its level's centre a sample counts, on the grid.
    minus_one: Tensor
    outside: Tensor


class GridSampleAttention(GridSampleBackend[AttentionCall]):
    probes = PROBES

    def reasons(self, call: AttentionCall) -> list[str]:
        if not is_uploaded(call.spatial_shapes) and device_of(call.value).is_capturing_launches():
            return ["it reads spatial_shapes, which a graph cannot capture unless they are a list"]
        return super().reasons(call)

    def points(self, call: AttentionCall) -> tuple[int, ...]:
        return call.points

    def operands(self, call: AttentionCall) -> Operands:
        levels = read_levels(call.spatial_shapes, call.value)
        dtype = working_dtype(call.value.dtype)
        constants = _constants(levels, call.points, dtype, call.value.device)
        locations = by_group(call.locations).to(dtype)
        weights = by_group(call.weights).to(dtype)

        grid = torch.add(constants.minus_one, locations, alpha=2)  # 2 * locations - 1, in one step
        near = grid.abs() < constants.reach  # This is false for NaN.
        if call.skips_nan:
            weights = weights.masked_fill(~near.all(dim=3), 0)
            poison = None
        else:
            # A number less itself is 0 if it is finite, and NaN if it is not.
            poison = (locations - locations).sum(dim=3)
        maps = _level_maps(call.value.to(dtype), levels)
        return Operands(maps, torch.where(near, grid, constants.outside), weights, poison)

    def gradients(self, call: AttentionCall, grad: Operands) -> Gradients:
        images, pixels, heads, _ = call.value.shape
        by_level = [grad_map.flatten(2) for grad_map in grad.maps]
        if sum(part.shape[2] for part in by_level) != pixels:  # An empty level was given a pixel.
            areas = _areas(read_levels(call.spatial_shapes, call.value))
            by_level = [part[:, :, :area] for part, area in zip(by_level, areas)]
        return {
            "value": torch.cat(by_level, dim=2).unflatten(0, (images, heads)).permute(0, 3, 1, 2),
            "locations": by_output(grad.grid * 2, images),
            "weights": by_output(grad.weights, images),
        }


def _areas(levels: tuple[Sizes, ...]) -> list[int]:
    return [height * width for height, width in levels]


def _level_maps(value: Tensor, levels: tuple[Sizes, ...]) -> list[Tensor]:
    """From [N, pixels, heads, D] to [B, D, H, W] for each level."""
    pixels = value.permute(0, 2, 3, 1).flatten(0, 1)
    maps = []
    for part, size in zip(split(pixels, _areas(levels), 2), levels):
        if 0 in size:  # grid_sample refuses an empty map, so it gets one pixel of zeros.
            maps.append(part.new_zeros((*part.shape[:2], 1, 1)))
        else:
            maps.append(part.unflatten(2, size))
    return maps


@functools.lru_cache(maxsize=256)
def _constants(
    levels: tuple[Sizes, ...], points: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> _Constants:
    reach = []
    for (height, width), count in zip(levels, points):
        is_empty = height * width == 0
        # A sample counts up to half a pixel past the level's edge, which is at 1 on the grid.
        level_reach = [0, 0] if is_empty else [1 + 1 / width, 1 + 1 / height]
        reach.extend([level_reach] * count)
    with torch.inference_mode(False):  # A later call may use them outside that mode.
        return _Constants(
            reach=torch.tensor(reach, dtype=dtype, device=device),
            minus_one=torch.tensor([-1], dtype=dtype, device=device),
            outside=torch.tensor([OUTSIDE], dtype=dtype, device=device),
        )


BACKEND = GridSampleAttention()
