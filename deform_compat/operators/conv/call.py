"""A convolution's arguments, its validated call, and the validation between them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from deform_compat.core.arguments import AXES, Sizes, check_dtypes, check_rank, dtype_mismatch
from deform_compat.core.torch_state import example_sizes
from deform_compat.operators.base import OPERATORS, AnyOperator
from deform_compat.operators.window import IntOrSizes, Window, check_grid, make_window

_OPERATOR_OF_RANK = {1: "deform_conv1d", 2: "deform_conv2d", 3: "deform_conv3d"}


class ConvTensors(NamedTuple):
    """``ConvCall`` gives their shapes."""

    input: Tensor
    offset: Tensor
    weight: Tensor
    bias: Tensor | None
    mask: Tensor | None


class ConvOptions(NamedTuple):
    stride: IntOrSizes
    padding: IntOrSizes | str
    dilation: IntOrSizes
    # A sample at exactly -1 reads zero, and the slope jumps there. torchvision gives its offset the
    # slope towards the image. With this, it gets none, as in mmcv and the other extensions.
    zero_edge: bool
    # The quickest back end takes the call, so the last bits may differ from torchvision's. Without
    # this, the call goes to torchvision's kernel unless that would fail or be wrong.
    fast: bool


class ConvCall(NamedTuple):
    """A deformable convolution, in torchvision's layout. H and W stand for 1 to 3 axes.

    A tap is one position of the kernel, so a 3x3 kernel has nine.
    """

    input: Tensor  # [N, C, H, W]
    offset: Tensor  # [N, offset_groups * taps * 2, Ho, Wo], as (y, x)
    weight: Tensor  # [O, C / groups, kh, kw]
    bias: Tensor | None  # [O]
    mask: Tensor | None  # [N, offset_groups * taps, Ho, Wo]
    window: Window
    groups: int
    offset_groups: int
    zero_edge: bool = False  # See ConvOptions for these two.
    fast: bool = False
    training: bool = False

    @property
    def operator(self) -> AnyOperator:
        return OPERATORS[_OPERATOR_OF_RANK[len(self.window.kernel)]]

    @property
    def tensors(self) -> ConvTensors:
        return ConvTensors(self.input, self.offset, self.weight, self.bias, self.mask)

    def with_tensors(self, tensors: Iterable[Tensor | None]) -> ConvCall:
        geometry = (self.window, self.groups, self.offset_groups)
        return ConvCall._make((*tensors, *geometry, self.zero_edge, self.fast, self.training))

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel)

    @property
    def image_size(self) -> Sizes:
        return sides_of(self.input)

    @property
    def output_size(self) -> Sizes:
        return sides_of(self.offset)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.input.shape[0], self.weight.shape[0], *sides_of(self.offset)


def sides_of(maps: Tensor) -> Sizes:
    """The sizes after the batch and the channels."""
    return tuple(maps.shape)[2:]


def other_than_channels(maps: Tensor) -> Sizes:
    """The axes that the bias's gradient is summed over."""
    return (0, *range(2, maps.dim()))


def kernel_of(weight: Tensor, rank: int) -> Sizes:
    check_rank("weight", weight, f"[out_channels, in_channels / groups, {AXES[rank]}]")
    if 0 in weight.shape[1:]:
        raise RuntimeError(
            f"weight needs at least one input channel and one tap, got shape {tuple(weight.shape)}"
        )
    return tuple([int(side) for side in sides_of(weight)])


def check_bias(bias: Tensor, weight: Tensor) -> None:
    """It only counts the values. Any shape or dtype is legal, as in torchvision."""
    if bias.numel() != weight.shape[0]:
        raise RuntimeError(
            f"bias has shape {tuple(bias.shape)}, expected one value for each of the weight's "
            f"{weight.shape[0]} output channels"
        )


def validate(
    tensors: ConvTensors, options: ConvOptions, sizes: bool = True, rank: int = 2
) -> ConvCall:
    """Faults are reported in torchvision's order: shapes first, and then dtypes."""
    input, offset, weight, bias, mask = tensors
    kernel = kernel_of(weight, rank)
    window = make_window(kernel, options.stride, options.padding, options.dilation, rank)
    check_rank("input", input, f"[batch, channels, {AXES[rank]}]")
    check_rank("offset", offset, f"[batch, {rank} * offset_groups * taps, {AXES[rank]}]")
    taps = 1
    for side in window.kernel:  # Old releases of torch.compile do not know math.prod.
        taps *= side
    groups = _weight_groups(input.shape[1], weight)
    offset_groups = _offset_groups(input.shape[1], offset.shape[1], taps, rank)
    if bias is not None:
        check_bias(bias, weight)
    if mask is not None:
        _check_mask(mask, offset_groups * taps, rank)
    if sizes:
        _check_output_size("offset", offset, input, window)
        if mask is not None:
            _check_output_size("mask", mask, input, window)

    # torchvision takes an empty batch of any dtype.
    is_empty = sizes and example_sizes([input.shape[0]]) == [0]
    if not is_empty:
        check_dtypes(("input", "offset", "mask"), (input, offset, mask))
        if weight.dtype != input.dtype:
            raise dtype_mismatch("weight", weight, input, float32_too=False)
    return ConvCall(
        input=input,
        offset=offset,
        weight=weight,
        bias=bias,
        mask=mask,
        window=window,
        groups=groups,
        offset_groups=offset_groups,
        zero_edge=options.zero_edge,
        fast=options.fast,
        training=False,
    )


def _check_mask(mask: Tensor, samples: int, rank: int) -> None:
    check_rank("mask", mask, f"[batch, offset_groups * taps, {AXES[rank]}]")
    if mask.shape[1] != samples:
        raise RuntimeError(
            f"mask.shape[1] is not valid: got {mask.shape[1]}, expected {samples}, "
            f"one for each sample. Were offset and mask split in the wrong place?"
        )


def _check_output_size(name: str, maps: Tensor, input: Tensor, window: Window) -> None:
    found = (maps.shape[0], *sides_of(maps))
    check_grid(name, found, (input.shape[0], *sides_of(input)), window)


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
