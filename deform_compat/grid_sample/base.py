"""Weighted sums of ``grid_sample``'s samples, and their gradients. Nothing is written in place."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from deform_compat.checking.probe import probe_samples
from deform_compat.core.cutting import split
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators.backend import KeepingBackend, Kept
from deform_compat.operators.base import CallT, Gradients, Wanted

OUTSIDE = 3.0  # of even a map of one pixel, where it has neither value nor slope
_MODE = (0, 0, False)  # bilinear, zeros outside, and -1 is the outer side of the first pixel


class Maps(NamedTuple):
    """B counts images times groups, and Q outputs."""

    images: list[Tensor]  # [B, D, H, W] each
    grid: Tensor  # [B, Q, samples, 2], as (x, y) from -1 to 1
    weights: Tensor  # [B, Q, samples]
    poison: Tensor | None = None  # 0 or NaN, which is added to the weights in the forward alone


class GridSampleBackend(KeepingBackend[CallT]):
    name = "grid_sample"
    probes: ClassVar[tuple[dict[str, Any], ...]]  # options of the operator's sample()

    @abstractmethod
    def points(self, call: CallT) -> Sequence[int]:
        """Each map's share of the samples."""

    @abstractmethod
    def maps(self, call: CallT) -> Maps: ...

    @abstractmethod
    def gradients(self, call: CallT, found: Maps) -> Gradients:
        """From those of its maps."""

    def reasons(self, call: CallT) -> list[str]:
        if call.training and torch.are_deterministic_algorithms_enabled():
            return ["its backward is not deterministic"]
        if max(call.operator.flops(call) // 2, 4 * call.input.numel()) >= 2**31:
            return ["it holds all samples at once, and takes fewer than 2**31 values"]
        return [] if call.input.is_cpu else probe_samples(self, call, self.probes)

    def forward_keeping(self, call: CallT) -> tuple[Tensor, Kept]:
        maps, (images, *_, channels) = self.maps(call), call.output_shape
        pairs = zip(maps.images, split(maps.grid, self.points(call), 2))
        parts = [torch.grid_sampler_2d(image, grid, *_MODE) for image, grid in pairs]
        samples = torch.cat(parts, dim=3) if len(parts) > 1 else parts.pop()  # [B, D, Q, samples]
        weights = maps.weights if maps.poison is None else maps.weights + maps.poison
        total = (samples * weights.unsqueeze(1)).sum(dim=3).reshape(images, channels, -1)
        output = total.transpose(1, 2).reshape(call.output_shape).to(call.input.dtype)
        return output, (samples, maps.grid, maps.weights, *maps.images)

    def backward_with(self, kept: Kept, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        samples, grid, weights, *maps = kept or self.forward_keeping(call)[1]
        (images, *pixels, channels), points = call.output_shape, self.points(call)
        grad = grad.to(working_dtype(grad.dtype)).reshape(images, math.prod(pixels), channels)
        grad = grad.transpose(1, 2).reshape(*samples.shape[:3], 1)
        shares = split(grad * weights.unsqueeze(1), points, 3)
        backward = torch.ops.aten.grid_sampler_2d_backward
        each = zip(shares, maps, split(grid, points, 2))
        of_maps, of_grids = zip(*[backward(*one, *_MODE, [True, True]) for one in each])
        found = Maps(list(of_maps), torch.cat(of_grids, dim=2), (samples * grad).sum(dim=1))
        return self.gradients(call, found)


def by_group(values: Tensor) -> Tensor:
    """From [N, Q, groups, ...] to [B, Q, ...]."""
    return values.transpose(1, 2).flatten(0, 1)


def by_output(values: Tensor, images: int) -> Tensor:
    """The reverse."""
    return torch.unflatten(values, 0, (images, -1)).transpose(1, 2)
