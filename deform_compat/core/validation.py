"""Turns arguments into a validated call, or raises an error that says what is wrong.

The tensors have passed ``check_tensors``. With ``sizes=False``, batch, height and width go
unchecked: while a graph is captured they may be symbolic, and comparing them would pin them.
"""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

from torch import Tensor

from deform_compat.core.arguments import (
    ArgumentTypeError,
    as_int,
    as_pair,
    check_dtypes,
    check_grid,
    check_rank,
    dtype_mismatch,
)
from deform_compat.core.calls import AggregateCall, ConvCall, Pair, Window


def make_window(kernel: Pair, stride: Any, padding: Any, dilation: Any) -> Window:
    return Window(
        kernel,
        as_pair("stride", stride, 1),
        as_pair("padding", padding, 0),
        as_pair("dilation", dilation, 1),
    )


def kernel_of(weight: Tensor) -> Pair:
    check_rank("weight", weight, "[out_channels, in_channels / groups, height, width]")
    if 0 in weight.shape[1:]:
        raise RuntimeError(
            f"weight needs at least one input channel and one tap, got shape {tuple(weight.shape)}"
        )
    return int(weight.shape[2]), int(weight.shape[3])


def conv_call(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Window,
    sizes: bool = True,
) -> ConvCall:
    """The bias is only counted here. Any shape or dtype is legal, as in torchvision."""
    check_rank("input", input, "[batch, channels, height, width]")
    check_rank("offset", offset, "[batch, 2 * offset_groups * taps, height, width]")
    taps = window.kernel[0] * window.kernel[1]
    groups = _weight_groups(input.shape[1], weight)
    offset_groups = _offset_groups(input.shape[1], offset.shape[1], taps)
    if bias is not None and bias.numel() != weight.shape[0]:
        raise RuntimeError(
            f"bias has shape {tuple(bias.shape)}, expected one value for each of the weight's "
            f"{weight.shape[0]} output channels"
        )
    if mask is not None:
        check_rank("mask", mask, "[batch, offset_groups * taps, height, width]")
        if mask.shape[1] != offset_groups * taps:
            raise RuntimeError(
                f"mask.shape[1] is not valid: got {mask.shape[1]}, expected {offset_groups * taps},"
                f" half the offset's channels. Were offset and mask split in the wrong place?"
            )
    if sizes:
        batch, _, height, width = input.shape
        for name, tensor in (("offset", offset), ("mask", mask)):
            if tensor is not None:
                images, _, rows, columns = tensor.shape
                check_grid(name, (images, rows, columns), batch, (height, width), window)
    # After the shapes, in torchvision's order.
    if not sizes or input.shape[0]:  # torchvision takes an empty batch of any dtype
        check_dtypes(input, offset, mask)
        if weight.dtype != input.dtype:
            raise dtype_mismatch("weight", weight, input, float32_too=False)
    return ConvCall(input, offset, weight, bias, mask, window, groups, offset_groups)


def _weight_groups(channels: int, weight: Tensor) -> int:
    groups = channels // weight.shape[1]
    if groups == 0 or channels % weight.shape[1]:
        raise RuntimeError(
            f"input has {channels} channels, expected a positive multiple of weight.shape[1] = "
            f"{weight.shape[1]}. Check the layer's in_channels, and that the input is NCHW."
        )
    if weight.shape[0] % groups:
        raise RuntimeError(
            f"weight has {weight.shape[0]} output channels, expected a multiple of its {groups} "
            f"groups ({channels} input channels / weight.shape[1]). Check the layer's in_channels."
        )
    return groups


def _offset_groups(channels: int, offset_channels: int, taps: int) -> int:
    groups = offset_channels // (2 * taps)
    if groups == 0 or offset_channels % (2 * taps):
        raise RuntimeError(
            f"offset.shape[1] is not valid: the shape of the offset tensor needs a positive "
            f"multiple of {2 * taps} channels (y and x for {taps} taps), got {offset_channels}. "
            f"Check the output channels of the layer that predicts it."
        )
    if channels % groups:
        raise RuntimeError(
            f"offset has {offset_channels} channels, which makes {groups} offset groups; expected "
            f"a number that divides the input's {channels} channels. Is the mask still joined on?"
        )
    return groups


def aggregate_call(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    window: Window,
    groups: Any,
    offset_scale: Any,
    remove_center: Any,
    sizes: bool = True,
) -> AggregateCall:
    check_rank("input", input, "[batch, height, width, channels]")
    check_rank("offset", offset, "[batch, height, width, groups * taps * 2]")
    check_rank("mask", mask, "[batch, height, width, groups * taps]")
    check_dtypes(input, offset, mask)
    groups = as_int("groups", groups, 1)
    if not isinstance(offset_scale, (float, int, Real)):
        raise ArgumentTypeError(f"offset_scale must be a number, got {offset_scale!r}")
    if not -math.inf < float(offset_scale) < math.inf:
        raise RuntimeError(f"offset_scale must be finite, got {offset_scale}")
    # Old versions of torch.compile cannot trace the call's properties.
    taps = window.kernel[0] * window.kernel[1] - (1 if remove_center else 0)
    if taps == 0:
        raise RuntimeError("remove_center leaves a 1x1 kernel with no taps")
    if input.shape[3] % groups:
        raise RuntimeError(
            f"input has {input.shape[3]} channels, expected a multiple of groups = {groups}. "
            f"Channels come last: [batch, height, width, channels]."
        )
    for name, tensor, per_tap in (("offset", offset, 2), ("mask", mask, 1)):
        if tensor.shape[3] != groups * taps * per_tap:
            raise RuntimeError(
                f"{name} has {tensor.shape[3]} channels, expected {groups * taps * per_tap}: "
                f"{per_tap} for each of {taps} taps in {groups} groups. Check kernel_size, "
                f"groups and remove_center."
            )
        if sizes:
            image = (input.shape[1], input.shape[2])
            check_grid(name, tuple(tensor.shape[:3]), input.shape[0], image, window)
    scale, centreless = float(offset_scale), bool(remove_center)
    return AggregateCall(input, offset, mask, window, groups, scale, centreless)
