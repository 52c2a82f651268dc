"""The convolution in float64, one tap at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from deform_compat.operators.bilinear import bilinear, window_corners
from deform_compat.operators.conv.call import ConvCall


def tap_positions(call: ConvCall) -> Iterator[list[Tensor]]:
    """For each tap in turn, y and x as [N, offset_groups, Ho, Wo]. Likewise for other ranks."""
    window = call.window
    corners = window_corners(call)
    offset = call.offset.unflatten(1, (call.offset_groups, call.taps, len(window.kernel)))
    places_in_kernel = itertools.product(*[range(side) for side in window.kernel])
    for tap, place in enumerate(places_in_kernel):
        axes = zip(corners, place, window.dilation, offset[:, :, tap].unbind(2))
        yield [corner + index * dilation + moved for corner, index, dilation, moved in axes]


def reference(call: ConvCall) -> Tensor:
    out_channels = call.weight.shape[0]
    group_channels = call.weight.shape[1]
    image = call.input.unflatten(1, (call.offset_groups, -1))
    weight = call.weight.flatten(2).unflatten(0, (call.groups, out_channels // call.groups))
    total: Tensor = image.new_zeros(call.output_shape)
    for tap, position in enumerate(tap_positions(call)):
        samples = bilinear(image, position, call.zero_edge)  # [N, offset_groups, D, Ho, Wo]
        if call.mask is not None:
            samples = samples * call.mask[:, tap :: call.taps].unsqueeze(2)
        by_weight_group = samples.flatten(1, 2).unflatten(1, (call.groups, group_channels))
        products = torch.einsum("goc,ngc...->ngo...", weight[..., tap], by_weight_group)
        total = total + products.flatten(1, 2)
    if call.bias is None:
        return total
    return (total.movedim(1, -1) + call.bias).movedim(-1, 1)
