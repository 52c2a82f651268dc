"""A validated convolution, and its validation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from deform_compat.core import arguments
from deform_compat.core.arguments import AXES, Sizes, check_dtypes, check_rank
from deform_compat.core.torch_state import example_sizes
from deform_compat.operators.base import OPERATORS, Operator, Tensors
from deform_compat.operators.window import Window, check_grid, make_window


class ConvCall(NamedTuple):
    """A deformable convolution, in torchvision's layout. H and W stand for 1 to 3 axes."""

    input: Tensor  # [N, C, H, W]
    offset: Tensor  # [N, offset_groups * taps * 2, Ho, Wo], as (y, x)
    weight: Tensor  # [O, C / groups, kh, kw]
    bias: Tensor | None  # [O]
    mask: Tensor | None  # [N, offset_groups * taps, Ho, Wo]
    window: Window
    groups: int
    offset_groups: int
    zero_edge: bool = False
    fast: bool = False
    training: bool = False

    @property
    def operator(self) -> Operator[Any]:
        return OPERATORS[f"deform_conv{len(self.window.kernel)}d"]

    @property
    def tensors(self) -> Tensors:
        return self.input, self.offset, self.weight, self.bias, self.mask

    def with_tensors(self, tensors: Sequence[Any]) -> ConvCall:
        return tuple.__new__(ConvCall, (*tensors, *self[len(tensors) :]))

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel)

    @property
    def image_size(self) -> Sizes:
        return tuple(self.input.shape)[2:]

    @property
    def output_size(self) -> Sizes:
        return tuple(self.offset.shape)[2:]

    @property
    def output_shape(self) -> tuple[int, ...]:
        _, _, *size = self.offset.shape
        return self.input.shape[0], self.weight.shape[0], *size


def kernel_of(weight: Tensor, rank: int) -> Sizes:
    check_rank("weight", weight, f"[out_channels, in_channels / groups, {AXES[rank]}]")
    if 0 in weight.shape[1:]:
        raise RuntimeError(
            f"weight needs at least one input channel and one tap, got shape {tuple(weight.shape)}"
        )
    return tuple([int(side) for side in weight.shape[2:]])


def validate(tensors: Any, options: Sequence[Any], sizes: bool = True, rank: int = 2) -> ConvCall:
    """The bias is only counted here. Any shape or dtype is legal, as in torchvision."""
    input, offset, weight, bias, mask = tensors
    stride, padding, dilation, zero_edge, fast = options
    window = make_window(kernel_of(weight, rank), stride, padding, dilation, rank)
    check_rank("input", input, f"[batch, channels, {AXES[rank]}]")
    check_rank("offset", offset, f"[batch, {rank} * offset_groups * taps, {AXES[rank]}]")
    taps = 1
    for side in window.kernel:  # old versions of torch.compile do not know math.prod
        taps *= side
    groups = _weight_groups(input.shape[1], weight)
    offset_groups = _offset_groups(input.shape[1], offset.shape[1], taps, rank)
    if bias is not None and bias.numel() != weight.shape[0]:
        raise RuntimeError(
            f"bias has shape {tuple(bias.shape)}, expected one value for each of the weight's "
            f"{weight.shape[0]} output channels"
        )
    if mask is not None:
        check_rank("mask", mask, f"[batch, offset_groups * taps, {AXES[rank]}]")
        if mask.shape[1] != offset_groups * taps:
            raise RuntimeError(
                f"mask.shape[1] is not valid: got {mask.shape[1]}, expected {offset_groups * taps},"
                f" one for each sample. Were offset and mask split in the wrong place?"
            )
    if sizes:
        for name, tensor in (("offset", offset), ("mask", mask)):
            if tensor is not None:
                check_grid(name, _grid(tensor), _grid(input), window)
    # After the shapes, in torchvision's order. It takes an empty batch of any dtype.
    if not sizes or example_sizes([input.shape[0]]) != [0]:
        check_dtypes(("input", "offset", "mask"), (input, offset, mask))
        if weight.dtype != input.dtype:
            raise arguments.dtype_mismatch("weight", weight, input, float32_too=False)
    return ConvCall(
        input, offset, weight, bias, mask, window, groups, offset_groups, zero_edge, fast, False
    )


def _grid(tensor: Tensor) -> tuple[int, ...]:
    return tensor.shape[0], *tensor.shape[2:]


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


def _offset_groups(channels: int, offset_channels: int, taps: int, rank: int) -> int:
    groups = offset_channels // (rank * taps)
    if groups == 0 or offset_channels % (rank * taps):
        raise RuntimeError(
            f"offset.shape[1] is not valid: the shape of the offset tensor needs a positive "
            f"multiple of {rank * taps} channels ({rank} for each of {taps} taps), got "
            f"{offset_channels}. Check the output channels of the layer that predicts it."
        )
    if channels % groups:
        raise RuntimeError(
            f"offset has {offset_channels} channels, which makes {groups} offset groups; expected "
            f"a number that divides the input's {channels} channels. Is the mask still joined on?"
        )
    return groups
