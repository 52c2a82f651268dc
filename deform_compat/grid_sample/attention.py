"""Attention on ``grid_sample``, under our rules for NaN and for a level's edge."""

import functools

import torch
from torch import Tensor

from deform_compat.core.arguments import Sizes
from deform_compat.core.cutting import split
from deform_compat.core.device import device_of
from deform_compat.core.dtypes import working_dtype
from deform_compat.grid_sample.base import OUTSIDE, GridSampleBackend, Maps, by_group, by_output
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.levels import is_uploaded, read_levels
from deform_compat.operators.attention.samples import PROBES
from deform_compat.operators.base import Gradients


class GridSampleAttention(GridSampleBackend[AttentionCall]):
    probes = PROBES

    def reasons(self, call: AttentionCall) -> list[str]:
        if not is_uploaded(call.spatial_shapes) and device_of(call.value).is_capturing():
            return ["it reads spatial_shapes, which a graph cannot capture unless they are a list"]
        return super().reasons(call)

    def points(self, call: AttentionCall) -> tuple[int, ...]:
        return call.points

    def maps(self, call: AttentionCall) -> Maps:
        levels = read_levels(call.spatial_shapes, call.value)
        dtype = working_dtype(call.input.dtype)
        reach, minus_one, outside = _constants(levels, call.points, dtype, call.value.device)
        locations, weights = by_group(call.locations).to(dtype), by_group(call.weights).to(dtype)
        grid = torch.add(minus_one, locations, alpha=2)
        near = grid.abs() < reach  # NaN is not
        if call.skips_nan:
            weights = weights.masked_fill(~near.all(dim=3), 0)
        poison = None if call.skips_nan else (locations - locations).sum(dim=3)  # if not finite
        pixels = call.value.to(dtype).permute(0, 2, 3, 1).flatten(0, 1)
        images = [
            part.unflatten(2, size) if all(size) else part.new_zeros((*part.shape[:2], 1, 1))
            for part, size in zip(split(pixels, [h * w for h, w in levels], 2), levels)
        ]
        return Maps(images, torch.where(near, grid, outside), weights, poison)

    def gradients(self, call: AttentionCall, found: Maps) -> Gradients:
        images, pixels, heads, _ = call.value.shape
        parts = [part.flatten(2) for part in found.images]
        if sum(part.shape[2] for part in parts) != pixels:  # an empty level was given a pixel
            levels = read_levels(call.spatial_shapes, call.value)
            parts = [part[:, :, : h * w] for part, (h, w) in zip(parts, levels)]
        value = torch.cat(parts, dim=2).unflatten(0, (images, heads)).permute(0, 3, 1, 2)
        locations, weights = by_output(found.grid * 2, images), by_output(found.weights, images)
        return {"value": value, "locations": locations, "weights": weights}


@functools.lru_cache(maxsize=256)  # a copy to a device would wait for it
def _constants(
    levels: tuple[Sizes, ...], points: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """How far from a level's centre each of a query's samples counts, then -1 and ``OUTSIDE``."""
    sizes = [size for size, count in zip(levels, points) for _ in range(count)]
    reach = [[1 + 1 / w, 1 + 1 / h] if h * w else [0, 0] for h, w in sizes]
    with torch.inference_mode(False):
        return [torch.tensor(one, dtype=dtype, device=device) for one in (reach, [-1], [OUTSIDE])]


BACKEND = GridSampleAttention()
