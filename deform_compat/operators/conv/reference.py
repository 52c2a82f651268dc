"""The convolution in float64, one tap at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from deform_compat.operators.bilinear import bilinear, window_corners
from deform_compat.operators.conv.call import ConvCall


def tap_positions(call: ConvCall) -> Iterator[list[Tensor]]:
    """For each tap in turn, y and x as [N, offset_groups, Ho, Wo]."""
    corners, window = window_corners(call), call.window
    offset = call.offset.unflatten(1, (call.offset_groups, call.taps, len(corners)))
    for k, tap in enumerate(itertools.product(*map(range, window.kernel))):
        axes = zip(corners, tap, window.dilation, offset[:, :, k].unbind(2))
        yield [corner + index * dilation + moved for corner, index, dilation, moved in axes]


def reference(call: ConvCall) -> Tensor:
    image = call.input.unflatten(1, (call.offset_groups, -1))
    out_channels, group_channels = call.weight.shape[:2]
    weight = call.weight.flatten(2).unflatten(0, (call.groups, out_channels // call.groups))
    total: Tensor = image.new_zeros(call.output_shape)
    for k, position in enumerate(tap_positions(call)):
        samples = bilinear(image, position, call.zero_edge)
        if call.mask is not None:
            samples = samples * call.mask[:, k :: call.taps].unsqueeze(2)
        samples = samples.flatten(1, 2).unflatten(1, (call.groups, group_channels))
        total = total + torch.einsum("goc,ngc...->ngo...", weight[..., k], samples).flatten(1, 2)
    return total if call.bias is None else (total.movedim(1, -1) + call.bias).movedim(-1, 1)
