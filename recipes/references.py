"""Puts torchvision's kernel, or a project's own PyTorch form, where the project calls us."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torchvision
from torch import Tensor


def modulated_conv(
    input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, *window: Any
) -> Tensor:
    """The groups, which end ``window``, follow from the tensors."""
    return torchvision.ops.deform_conv2d(input, offset, weight, bias, *window[:3], mask=mask)


def flat_modulated_conv(
    input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, *window: Any
) -> Tensor:
    """The extension reads the start of each image's offsets and masks, however large they are."""
    size = torch.conv2d(input[:, :1], weight[:1, :1], None, *window[:3]).shape[2:]
    offset, mask = (
        maps.flatten(1)[:, : maps.shape[1] * size.numel()].unflatten(1, (-1, *size))
        for maps in (offset, mask)
    )
    return modulated_conv(input, offset, mask, weight, bias, *window)


def conv(input: Tensor, offset: Tensor, weight: Tensor, *window: Any) -> Tensor:
    return torchvision.ops.deform_conv2d(input, offset, weight, None, *window[:3])


def conv3d(input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, *_: Any) -> Tensor:
    """On grid_sample, for a kernel of 3 with a padding of 1."""
    size, total = torch.tensor(input.shape[2:]), bias.view(-1, 1, 1, 1)
    voxels = torch.stack(torch.meshgrid(*map(torch.arange, size), indexing="ij"), -1)
    for tap, moved in zip(itertools.product(range(3), repeat=3), offset.split(3, dim=1)):
        at = voxels + torch.tensor(tap) - 1 + moved.movedim(1, -1)
        grid = ((2 * at + 1) / size - 1).flip(-1)
        samples = torch.nn.functional.grid_sample(input, grid, align_corners=False)
        total = total + torch.einsum("oc,nc...->no...", weight[(..., *tap)], samples)
    return total


def for_dcn(layer: type) -> Any:
    def forward(self: Any, input: Tensor) -> Tensor:
        first, second, third = self.conv_offset_mask(input).chunk(3, dim=1)
        tensors = input, torch.cat([first, second], 1), third.sigmoid(), self.weight, self.bias
        return modulated_conv(*tensors, self.stride, self.padding, self.dilation)

    return mock.patch.object(layer, "forward", forward)


def for_mmcv() -> list[Any]:
    return [
        mock.patch("mmcv.ops.deform_conv.deform_conv2d", conv),
        mock.patch("mmcv.ops.modulated_deform_conv.modulated_deform_conv2d", modulated_conv),
    ]


def for_attention(function: type, pytorch_form: Callable[..., Tensor]) -> Any:
    def apply(value: Tensor, shapes: Tensor, starts: Tensor, *rest: Any) -> Tensor:
        return pytorch_form(value, shapes, *rest[:2])

    return mock.patch.object(function, "apply", apply)


def attention_inputs(channels: int = 256) -> dict[str, Tensor]:
    """For Deformable-DETR's attention layer and its copies."""
    shapes = torch.tensor([[9, 13], [5, 7], [3, 4], [2, 2]])
    pixels = shapes.prod(1)
    return {
        "query": torch.randn(2, 20, channels),
        "reference_points": torch.rand(2, 20, 4, 2),
        "input_flatten": torch.randn(2, int(pixels.sum()), channels),
        "input_spatial_shapes": shapes,
        "input_level_start_index": pixels.cumsum(0) - pixels,
    }
