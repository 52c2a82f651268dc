"""The ordinary operators that models run where they have no deformable kernel, or in its place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.operators.aggregate.call import AggregateCall
from deform_compat.operators.aggregate.decomposition import axes_of
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.levels import read_levels
from deform_compat.operators.conv.call import ConvCall

_CONVOLUTION_OF_RANK = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}


class Contender(NamedTuple):
    """One way to compute a layer: ``function(*tensors)``."""

    function: Callable[..., Tensor]
    tensors: Sequence[Tensor | None]


class Baseline(NamedTuple):
    label: str
    make: Callable[..., Contender]  # It takes a call of its own operator.


def convolution(call: ConvCall) -> Contender:
    """The same layer without offsets or mask."""
    window = call.window
    function = functools.partial(
        _CONVOLUTION_OF_RANK[len(window.kernel)],
        stride=window.stride,
        padding=window.padding,
        dilation=window.dilation,
        groups=call.groups,
    )
    return Contender(function, (call.input, call.weight, call.bias))


def grid_sample_aggregate(call: AggregateCall) -> Contender:
    """The usual stand-in for the DCNv3 kernel, with its layouts and grid prepared beforehand."""
    height, width = call.image_size
    y_axis, x_axis = axes_of(call)
    y = y_axis.start + y_axis.offset  # [N, rows, columns, groups, taps], in pixels
    x = x_axis.start + x_axis.offset
    # For grid_sample, the image's outer edges lie at -1 and 1.
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=-1)

    def by_group(values: Tensor) -> Tensor:
        """From [N, rows, columns, groups, ...] to [N * groups, rows * columns, ...]."""
        regrouped = values.flatten(1, 2).transpose(1, 2).flatten(0, 1)
        return regrouped.to(call.input.dtype).contiguous()

    channels_first = call.input.permute(0, 3, 1, 2)
    image = channels_first.unflatten(1, (call.groups, -1)).flatten(0, 1)  # [N * groups, C, H, W]
    mask = by_group(call.mask.reshape(y.shape)).unsqueeze(1)

    def function(image: Tensor, grid: Tensor, mask: Tensor) -> Tensor:
        return (functional.grid_sample(image, grid, align_corners=False) * mask).sum(dim=-1)

    return Contender(function, (image.contiguous(), by_group(grid), mask))


def grid_sample_attention(call: AttentionCall) -> Contender:
    """The PyTorch form of attention, which models run where they have no kernel."""
    levels = read_levels(call.spatial_shapes, call.value)
    pixels_of_levels = [height * width for height, width in levels]
    images, _, heads, depth = call.value.shape

    def by_head(values: Tensor) -> Tensor:
        """From [N, queries, heads, ...] to [N * heads, queries, ...]."""
        return values.transpose(1, 2).flatten(0, 1)

    def function(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        maps = value.permute(0, 2, 3, 1).split(pixels_of_levels, dim=3)
        grids = by_head(2 * locations - 1).split(list(call.points), dim=2)
        samples = [  # Each is [N * heads, depth, queries, points].
            functional.grid_sample(image.reshape(-1, depth, *size), grid, align_corners=False)
            for image, size, grid in zip(maps, levels, grids)
        ]
        total = (torch.cat(samples, dim=3) * by_head(weights)[:, None]).sum(dim=3)
        return total.view(images, heads * depth, -1).transpose(1, 2).contiguous()

    return Contender(function, (call.value, call.locations, call.weights))


# By the operator's short name.
BASELINES = {
    "conv": Baseline("conv2d", convolution),
    "conv1d": Baseline("conv1d", convolution),
    "conv3d": Baseline("conv3d", convolution),
    "aggregate": Baseline("grid_sample", grid_sample_aggregate),
    "attention": Baseline("grid_sample", grid_sample_attention),
}
