"""Tiny layers for probes. Each has all of a call's doubtful features at once.

Huawei's tests cover one offset group, stride 1, dilation 1 and square kernels. Its older manuals
also rule out 1x1 kernels, whole-number offsets, and channels that are no multiple of 8.
"""

from typing import NamedTuple

import torch

from deform_compat.core.arguments import Sizes
from deform_compat.operators.calls import converted, joined_by_x
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.window import Window

_LONGEST_KERNEL = 7
_LONGEST_STEP = 3  # Of the stride, the padding and the dilation.
_SMALLEST_IMAGE = (5, 7)


class ProbeLayer(NamedTuple):
    """Calls with the same probe layer share one probe."""

    in_channels: int
    out_channels: int
    groups: int
    offset_groups: int
    window: Window

    def call(self, device: torch.device) -> ConvCall:
        """A call on two images, of which the second has whole-number offsets.

        Models start with such offsets, and finding them in a user's call would wait for the device.
        """
        call = random_conv(
            in_channels=self.in_channels,
            out_channels=self.out_channels,
            groups=self.groups,
            offset_groups=self.offset_groups,
            batch=2,
            size=self._image_size(),
            **self.window._asdict(),
        )
        call.offset[1].round_()
        return converted(call, lambda tensor: tensor.to(device))

    def _image_size(self) -> list[int]:
        """Each side has room for three windows, and for one more pixel."""
        window = self.window
        size = []
        for axis, least in enumerate(_SMALLEST_IMAGE):
            three_windows = window.spans()[axis] + 1 + 2 * window.stride[axis]
            size.append(max(three_windows + 1 - 2 * window.padding[axis], least))
        return size

    def __str__(self) -> str:
        pairs = [f"{name} {joined_by_x(pair)}" for name, pair in self.window._asdict().items()]
        return (
            f"a layer like this one (channels {self.in_channels}, groups {self.groups}, "
            f"offset groups {self.offset_groups}, {', '.join(pairs)})"
        )


def shrink(call: ConvCall) -> ProbeLayer:
    """A tiny layer with the same doubtful features as the call."""
    in_channels = _few_channels(call)
    if call.groups == 1:
        groups = 1
    elif call.groups == call.input.shape[1]:
        groups = in_channels  # A depthwise layer stays depthwise.
    else:
        groups = 4  # It is not the offset groups' 2, so a kernel cannot confuse them unnoticed.
    window = Window(
        kernel=_capped(call.window.kernel, _LONGEST_KERNEL),
        stride=_capped(call.window.stride, _LONGEST_STEP),
        padding=_capped(call.window.padding, _LONGEST_STEP),
        dilation=_capped(call.window.dilation, _LONGEST_STEP),
    )
    return ProbeLayer(
        in_channels=in_channels,
        out_channels=max(groups, 8),
        groups=groups,
        offset_groups=min(call.offset_groups, 2),
        window=window,
    )


def _few_channels(call: ConvCall) -> int:
    """A small count that is a multiple of 8 where the call's is: in all, and per offset group."""
    channels = call.input.shape[1]
    if channels % 8 != 0:
        return 12
    if channels // call.offset_groups % 8 != 0:
        return 8  # Each of two offset groups then has 4.
    return 16


def _capped(pair: Sizes, most: int) -> Sizes:
    """Limits both sides to ``most``. A side that was the shorter stays the shorter."""
    height, width = pair
    most_height = most - 1 if height < width else most
    most_width = most - 1 if width < height else most
    return min(height, most_height), min(width, most_width)
