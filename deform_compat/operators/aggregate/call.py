"""An aggregation's arguments, its validated call, and the validation between them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Real
from typing import NamedTuple

from torch import Tensor

from deform_compat.core.arguments import (
    MOST_SIZE,
    ArgumentTypeError,
    Sizes,
    as_int,
    check_dtypes,
    check_rank,
)
from deform_compat.operators.base import OPERATORS, AnyOperator
from deform_compat.operators.window import (
    IntOrSizes,
    Window,
    check_extents,
    check_grid,
    make_window,
)


class AggregateTensors(NamedTuple):
    """``AggregateCall`` gives their shapes."""

    input: Tensor
    offset: Tensor
    mask: Tensor


class AggregateOptions(NamedTuple):
    """``deform_aggregate`` describes them."""

    kernel_size: IntOrSizes
    stride: IntOrSizes
    padding: IntOrSizes
    dilation: IntOrSizes
    groups: int
    offset_scale: float
    remove_center: bool


class AggregateCall(NamedTuple):
    """The DCNv3/v4 operator. Taps run down each kernel column in turn."""

    input: Tensor  # [N, H, W, groups * D]
    offset: Tensor  # [N, Ho, Wo, groups * taps * 2], as (x, y)
    mask: Tensor  # [N, Ho, Wo, groups * taps]
    window: Window
    groups: int
    offset_scale: float
    remove_center: bool
    zero_edge: bool = True  # The extensions' rule at an image's edge. See ConvOptions.
    fast: bool = True
    training: bool = False

    @property
    def operator(self) -> AnyOperator:
        return OPERATORS["deform_aggregate"]

    @property
    def tensors(self) -> AggregateTensors:
        return AggregateTensors(self.input, self.offset, self.mask)

    def with_tensors(self, tensors: Iterable[Tensor | None]) -> AggregateCall:
        geometry = (self.window, self.groups, self.offset_scale, self.remove_center)
        return AggregateCall._make((*tensors, *geometry, self.zero_edge, self.fast, self.training))

    @property
    def taps(self) -> int:
        return count_taps(self.window.kernel, self.remove_center)

    @property
    def image_size(self) -> Sizes:
        return self.input.shape[1], self.input.shape[2]

    @property
    def output_size(self) -> Sizes:
        return self.offset.shape[1], self.offset.shape[2]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.input.shape[0], *self.output_size, self.input.shape[3])


def count_taps(kernel: Sizes, remove_center: bool) -> int:
    height, width = kernel
    return height * width - 1 if remove_center else height * width


def whole_scale(call: AggregateCall) -> int:
    """``offset_scale`` if the taps' scaled positions are integers of 32 bits, and otherwise 0."""
    scale = call.offset_scale
    if scale != int(scale) or abs(scale) * call.window.longest_dilated_side() > MOST_SIZE:
        return 0
    return int(scale)


def window_of(options: AggregateOptions) -> Window:
    return make_window(options.kernel_size, options.stride, options.padding, options.dilation)


def check_limits(input: Tensor, options: AggregateOptions) -> None:
    window = window_of(options)
    if input.dim() != 4:
        return  # Validation reports it.
    _, height, width, channels = input.shape
    check_extents((height, width), [channels], padding=[2 * pad for pad in window.padding])


def validate(
    tensors: AggregateTensors, options: AggregateOptions, sizes: bool = True
) -> AggregateCall:
    input, offset, mask = tensors
    window = window_of(options)
    check_rank("input", input, "[batch, height, width, channels]")
    check_rank("offset", offset, "[batch, height, width, groups * taps * 2]")
    check_rank("mask", mask, "[batch, height, width, groups * taps]")
    check_dtypes(("input", "offset", "mask"), tensors)
    groups = as_int("groups", options.groups, minimum=1)
    offset_scale = _as_scale(options.offset_scale)
    taps = count_taps(window.kernel, options.remove_center)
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
            check_grid(name, tensor.shape[:3], input.shape[:3], window)
    return AggregateCall(
        input=input,
        offset=offset,
        mask=mask,
        window=window,
        groups=groups,
        offset_scale=offset_scale,
        remove_center=bool(options.remove_center),
        zero_edge=True,
        fast=True,
        training=False,
    )


def _as_scale(offset_scale: object) -> float:
    # float and int are Real too, but old releases of torch.compile cannot tell.
    if not isinstance(offset_scale, (float, int, Real)):
        raise ArgumentTypeError(f"offset_scale must be a number, got {offset_scale!r}")
    if not -math.inf < float(offset_scale) < math.inf:
        raise RuntimeError(f"offset_scale must be finite, got {offset_scale}")
    return float(offset_scale)
