"""Puts torchvision's kernel, or a project's own PyTorch form, where the project calls us.

Each function has the signature of the project's own, and ignores arguments such as the groups,
which the tensors imply.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest import mock

import torch
import torchvision
from torch import Tensor, nn

from deform_compat.operators.window import IntOrSizes

Replacement = AbstractContextManager[object]


def conv(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: IntOrSizes,
    padding: IntOrSizes,
    dilation: IntOrSizes,
    *ignored: object,
) -> Tensor:
    return torchvision.ops.deform_conv2d(input, offset, weight, None, stride, padding, dilation)


def modulated_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: IntOrSizes,
    padding: IntOrSizes,
    dilation: IntOrSizes,
    *ignored: object,
) -> Tensor:
    return torchvision.ops.deform_conv2d(
        input, offset, weight, bias, stride, padding, dilation, mask
    )


def flat_modulated_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: IntOrSizes,
    padding: IntOrSizes,
    dilation: IntOrSizes,
    *ignored: object,
) -> Tensor:
    """The extension reads the start of each image's offsets and masks, however large they are."""
    one_channel = torch.conv2d(input[:, :1], weight[:1, :1], None, stride, padding, dilation)
    output_size = one_channel.shape[2:]

    def start_of(maps: Tensor) -> Tensor:
        length = maps.shape[1] * output_size.numel()
        return maps.flatten(1)[:, :length].unflatten(1, (-1, *output_size))

    return modulated_conv(
        input, start_of(offset), start_of(mask), weight, bias, stride, padding, dilation
    )


def conv3d(input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, *ignored: object) -> Tensor:
    """It is built on grid_sample, and only for a kernel of 3 with a padding of 1."""
    size = torch.tensor(input.shape[2:])
    axes = [torch.arange(length) for length in input.shape[2:]]
    voxels = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)
    taps = itertools.product(range(3), repeat=3)
    total = bias.view(-1, 1, 1, 1)
    for (depth, row, column), shift in zip(taps, offset.split(3, dim=1)):
        places = voxels + torch.tensor((depth, row, column)) - 1 + shift.movedim(1, -1)
        grid = ((2 * places + 1) / size - 1).flip(-1)
        samples = nn.functional.grid_sample(input, grid, align_corners=False)
        total = total + torch.einsum("oc,nc...->no...", weight[:, :, depth, row, column], samples)
    return total


def for_dcn(layer: type) -> Replacement:
    """For DCNv2's layer ``DCN``."""

    def forward(self: nn.Module, input: Tensor) -> Tensor:
        first, second, third = self.conv_offset_mask(input).chunk(3, dim=1)
        offset = torch.cat([first, second], dim=1)
        mask = third.sigmoid()
        return modulated_conv(
            input, offset, mask, self.weight, self.bias, self.stride, self.padding, self.dilation
        )

    return mock.patch.object(layer, "forward", forward)


def for_mmcv() -> list[Replacement]:
    return [
        mock.patch("mmcv.ops.deform_conv.deform_conv2d", conv),
        mock.patch("mmcv.ops.modulated_deform_conv.modulated_deform_conv2d", modulated_conv),
    ]


def for_mmdet_1(package: str) -> Replacement:
    """For mmdet 1.x, and for a copy of its operators in another package."""
    layers = sys.modules[f"{package}.ops.dcn.deform_conv"]
    return mock.patch.multiple(layers, deform_conv=conv, modulated_deform_conv=modulated_conv)


def for_attention(function: type, pytorch_form: Callable[..., Tensor]) -> Replacement:
    """For Deformable-DETR's autograd function and its copies."""

    def apply(
        value: Tensor,
        shapes: Tensor,
        starts: Tensor,
        locations: Tensor,
        weights: Tensor,
        *ignored: object,
    ) -> Tensor:
        return pytorch_form(value, shapes, locations, weights)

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
