"""What models run where they have no deformable kernel, or in its place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.operators.aggregate.call import AggregateCall
from deform_compat.operators.aggregate.decomposition import axes_of
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.levels import read_levels
from deform_compat.operators.conv.call import ConvCall


class Contender(NamedTuple):
    function: Callable[..., Tensor]
    tensors: Sequence[Tensor | None]


def convolution(call: ConvCall) -> Contender:
    _, stride, padding, dilation = call.window
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": call.groups}
    function = functools.partial(getattr(torch, f"conv{len(stride)}d"), **window)
    return Contender(function, (call.input, call.weight, call.bias))


def grid_sample_aggregate(call: AggregateCall) -> Contender:
    """The usual stand-in for the DCNv3 kernel, with its layouts and grid prepared beforehand."""
    height, width = call.image_size
    y, x = (axis.start + axis.offset for axis in axes_of(call))
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=-1)

    def by_group(values: Tensor) -> Tensor:
        """[N, rows, columns, groups, ...] to [N * groups, pixels, ...]."""
        return values.flatten(1, 2).transpose(1, 2).flatten(0, 1).to(call.input.dtype).contiguous()

    image = call.input.permute(0, 3, 1, 2).unflatten(1, (call.groups, -1)).flatten(0, 1)
    mask = by_group(call.mask.reshape(y.shape)).unsqueeze(1)

    def function(image: Tensor, grid: Tensor, mask: Tensor) -> Tensor:
        return (functional.grid_sample(image, grid, align_corners=False) * mask).sum(dim=-1)

    return Contender(function, (image.contiguous(), by_group(grid), mask))


def grid_sample_attention(call: AttentionCall) -> Contender:
    """What models run where they have no kernel."""
    levels = read_levels(call.spatial_shapes, call.value)
    images, _, heads, depth = call.value.shape

    def function(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        maps = value.permute(0, 2, 3, 1).split([height * width for height, width in levels], dim=3)
        grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).split(list(call.points), dim=2)
        samples = [
            functional.grid_sample(image.reshape(-1, depth, *size), grid, align_corners=False)
            for image, size, grid in zip(maps, levels, grids)
        ]
        total = (torch.cat(samples, dim=3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
        return total.view(images, heads * depth, -1).transpose(1, 2).contiguous()

    return Contender(function, (call.value, call.locations, call.weights))


BASELINES: dict[str, tuple[str, Callable[[Any], Contender]]] = {
    "conv": ("conv2d", convolution),
    **{name: (name, convolution) for name in ("conv1d", "conv3d")},
    "aggregate": ("grid_sample", grid_sample_aggregate),
    "attention": ("grid_sample", grid_sample_attention),
}
