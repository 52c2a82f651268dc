"""Weighted sums of ``grid_sample``'s samples, and their gradients. Nothing is written in place.

Each group of each image is one entry of ``grid_sample``'s batch. In shapes, B is images times
groups, D is the channels of a group, and Q is the output's pixels or queries.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from deform_compat.checking.probe import probe_samples
from deform_compat.core.cutting import split
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators.backend import KeepingBackend, Kept
from deform_compat.operators.base import CallT, Gradients, SampleOptions, Wanted

OUTSIDE = 3.0  # A sample here has neither value nor slope, even in a map of one pixel.

# These are the modes of torch's operator, as it numbers them.
_BILINEAR = 0
_ZERO_PADDING = 0
_ALIGN_CORNERS = False  # So -1 is the outer side of the first pixel, not its centre.


class Operands(NamedTuple):
    """A call in the form that ``grid_sample`` takes, or the gradients of that form."""

    maps: list[Tensor]  # [B, D, H, W] each
    grid: Tensor  # [B, Q, samples, 2], as (x, y) from -1 to 1
    weights: Tensor  # [B, Q, samples]
    # The forward alone adds this to the weights. It is NaN where an output must be NaN, or else 0.
    poison: Tensor | None = None


class GridSampleBackend(KeepingBackend[CallT]):
    name = "grid_sample"
    probes: ClassVar[tuple[SampleOptions, ...]]

    @abstractmethod
    def points(self, call: CallT) -> Sequence[int]:
        """Each map's share of the samples."""

    @abstractmethod
    def operands(self, call: CallT) -> Operands: ...

    @abstractmethod
    def gradients(self, call: CallT, grad: Operands) -> Gradients:
        """Takes the gradients of ``operands`` back to the call's tensors."""

    def reasons(self, call: CallT) -> list[str]:
        if call.training and torch.are_deterministic_algorithms_enabled():
            return ["its backward is not deterministic"]
        sampled_values = call.operator.flops(call) // 2  # Each is multiplied once and added once.
        map_values = 4 * call.input.numel()  # Padding may nearly double each side of a map.
        if max(sampled_values, map_values) >= 2**31:
            return ["it holds all samples at once, and takes fewer than 2**31 values"]
        if call.input.is_cpu:
            return []
        return probe_samples(self, call, self.probes)

    def forward_keeping(self, call: CallT) -> tuple[Tensor, Kept]:
        operands = self.operands(call)
        grids = split(operands.grid, self.points(call), 2)
        by_map = [_sample(image, grid) for image, grid in zip(operands.maps, grids)]
        samples = by_map[0] if len(by_map) == 1 else torch.cat(by_map, dim=3)  # [B, D, Q, samples]
        weights = operands.weights
        if operands.poison is not None:
            weights = weights + operands.poison
        total = (samples * weights.unsqueeze(1)).sum(dim=3)

        shape = call.output_shape
        channels_first = total.reshape(shape[0], shape[-1], -1)
        output = channels_first.transpose(1, 2).reshape(shape).to(call.input.dtype)
        return output, (samples, operands.grid, operands.weights, *operands.maps)

    def backward_with(self, kept: Kept, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        if not kept:
            _, kept = self.forward_keeping(call)
        samples, grid, weights, *maps = kept
        images, *output_size, channels = call.output_shape
        grad = grad.to(working_dtype(grad.dtype)).reshape(images, math.prod(output_size), channels)
        grad = grad.transpose(1, 2).reshape(*samples.shape[:3], 1)  # [B, D, Q, 1]

        points = self.points(call)
        grad_samples = split(grad * weights.unsqueeze(1), points, 3)
        grad_maps = []
        grad_grids = []
        for grad_part, image, grid_part in zip(grad_samples, maps, split(grid, points, 2)):
            grad_map, grad_grid = _sample_backward(grad_part, image, grid_part)
            grad_maps.append(grad_map)
            grad_grids.append(grad_grid)
        grad_operands = Operands(
            maps=grad_maps,
            grid=torch.cat(grad_grids, dim=2),
            weights=(samples * grad).sum(dim=1),
        )
        return self.gradients(call, grad_operands)


def _sample(image: Tensor, grid: Tensor) -> Tensor:
    return torch.grid_sampler_2d(image, grid, _BILINEAR, _ZERO_PADDING, _ALIGN_CORNERS)


def _sample_backward(grad: Tensor, image: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    wants_both = [True, True]
    grad_image, grad_grid = torch.ops.aten.grid_sampler_2d_backward(
        grad, image, grid, _BILINEAR, _ZERO_PADDING, _ALIGN_CORNERS, wants_both
    )
    return grad_image, grad_grid


def by_group(values: Tensor) -> Tensor:
    """From [N, Q, groups, ...] to [B, Q, ...]."""
    return values.transpose(1, 2).flatten(0, 1)


def by_output(values: Tensor, images: int) -> Tensor:
    """From [B, Q, ...] to [N, Q, groups, ...]."""
    return torch.unflatten(values, 0, (images, -1)).transpose(1, 2)
