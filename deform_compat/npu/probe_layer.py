"""Tiny layers for probes. Each has all of a call's doubtful features at once.

Huawei's tests cover one offset group, stride 1, dilation 1 and square kernels. Its older manuals
also rule out 1x1 kernels, whole-number offsets, and channels that are no multiple of 8.
"""

from typing import NamedTuple

import torch

from deform_compat.core.arguments import Sizes
from deform_compat.operators.base import converted
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.window import Window

_LONGEST_KERNEL, _LONGEST_STEP = 7, 3


class ProbeLayer(NamedTuple):
    """Calls with the same probe layer share one probe."""

    in_channels: int
    out_channels: int
    groups: int
    offset_groups: int
    window: Window

    def call(self, device: torch.device) -> ConvCall:
        """Two images, one of them with whole-number offsets.

        Models start with those, and spotting them in a user's call would take a device sync.
        """
        kernel, stride, padding, dilation = self.window
        size = [
            max(least, dilation[axis] * (kernel[axis] - 1) + 2 * (stride[axis] - padding[axis]) + 2)
            for axis, least in enumerate((5, 7))
        ]
        layer = self.in_channels, self.out_channels, self.groups, self.offset_groups
        call = random_conv(*layer, batch=2, size=size, **self.window._asdict())
        call.offset[1].round_()
        return converted(call, lambda tensor: tensor.to(device))

    def __str__(self) -> str:
        pairs = ", ".join(f"{name} {h}x{w}" for name, (h, w) in self.window._asdict().items())
        return (
            f"a layer like this one (channels {self.in_channels}, groups {self.groups}, "
            f"offset groups {self.offset_groups}, {pairs})"
        )


def shrink(call: ConvCall) -> ProbeLayer:
    channels = call.input.shape[1]
    if channels % 8:
        small = 12
    elif channels // call.offset_groups % 8:
        small = 8  # a multiple of 8 that its two offset groups are not
    else:
        small = 16
    # The two kinds of groups differ in number, so that a kernel cannot confuse them unnoticed.
    groups = 1 if call.groups == 1 else small if call.groups == channels else 4
    kernel, *steps = call.window
    window = Window(_capped(kernel, _LONGEST_KERNEL), *(_capped(s, _LONGEST_STEP) for s in steps))
    return ProbeLayer(small, max(groups, 8), groups, min(call.offset_groups, 2), window)


def _capped(pair: Sizes, most: int) -> Sizes:
    """The shorter side stays the shorter."""
    height, width = pair
    return min(height, most - (height < width)), min(width, most - (width < height))
