"""Each operator's tensors in the one layout that the sampling code knows."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.calls import AggregateCall, ConvCall, Pair
from deform_compat.core.positions import aggregate_positions, conv_positions


class Samples(NamedTuple):
    """Convolutions use [N, Ho, Wo, taps, groups], so that a pixel's samples are [taps, C].

    Aggregations use [N, Ho, Wo, groups, taps], so that those to be summed are adjacent.
    """

    y: Tensor
    x: Tensor
    mask: Tensor | None
    plane: Tensor  # image * groups + group, broadcastable


def _planes(images: int, groups: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.arange(images * groups, device=device, dtype=dtype)


def conv_image(input: Tensor, groups: int) -> Tensor:
    """A view as [N, groups, H, W, D]."""
    images, channels, height, width = input.shape
    return input.reshape(images, groups, channels // groups, height, width).permute(0, 1, 3, 4, 2)


def conv_samples(
    call: ConvCall, origin: Pair = (0, 0), index: torch.dtype = torch.int64
) -> Samples:
    y, x = conv_positions(call, origin)
    mask = None if call.mask is None else _pixels_first(call.mask.to(y.dtype).reshape(y.shape))
    plane = _planes(y.shape[0], call.offset_groups, y.device, index)
    return Samples(
        _pixels_first(y), _pixels_first(x), mask, plane.reshape(-1, 1, 1, 1, call.offset_groups)
    )


def _pixels_first(values: Tensor) -> Tensor:
    return values.permute(0, 3, 4, 2, 1).contiguous()


def aggregate_image(input: Tensor, groups: int) -> Tensor:
    """A view as [N, groups, H, W, D]."""
    images, height, width, channels = input.shape
    return input.reshape(images, height, width, groups, channels // groups).permute(0, 3, 1, 2, 4)


def aggregate_samples(
    call: AggregateCall, origin: Pair = (0, 0), index: torch.dtype = torch.int64
) -> Samples:
    y, x = aggregate_positions(call, origin)
    plane = _planes(y.shape[0], call.groups, y.device, index).reshape(-1, 1, 1, call.groups, 1)
    return Samples(y, x, call.mask.to(y.dtype).reshape(y.shape), plane)


def weight_matrices(call: ConvCall, dtype: torch.dtype) -> Tensor:
    """[groups, O / groups, taps * C / groups]."""
    outputs, channels = call.weight.shape[:2]
    weight = call.weight.to(dtype).permute(0, 2, 3, 1)
    return weight.reshape(call.groups, outputs // call.groups, call.taps * channels)


def column_matrices(columns: Tensor, call: ConvCall) -> Tensor:
    """Sampled values in the order [pixels, taps, C], to [groups, pixels, taps * C / groups]."""
    channels = call.weight.shape[1]
    columns = columns.reshape(-1, call.taps, call.groups, channels).permute(2, 0, 1, 3)
    return columns.flatten(2)
