"""A validated aggregation, and its validation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from deform_compat.core.arguments import ArgumentTypeError, Sizes, as_int, check_dtypes, check_rank
from deform_compat.operators.base import OPERATORS, Operator, Tensors
from deform_compat.operators.window import Window, check_extents, check_grid, make_window


class AggregateCall(NamedTuple):
    """The DCNv3/v4 operator. Taps run down each kernel column in turn."""

    input: Tensor  # [N, H, W, groups * D]
    offset: Tensor  # [N, Ho, Wo, groups * taps * 2], as (x, y)
    mask: Tensor  # [N, Ho, Wo, groups * taps]
    window: Window
    groups: int
    offset_scale: float
    remove_center: bool
    zero_edge: bool = True
    fast: bool = True
    training: bool = False

    @property
    def operator(self) -> Operator[Any]:
        return OPERATORS["deform_aggregate"]

    @property
    def tensors(self) -> Tensors:
        return self.input, self.offset, self.mask

    def with_tensors(self, tensors: Sequence[Any]) -> AggregateCall:
        return AggregateCall._make((*tensors, *self[len(tensors) :]))

    @property
    def taps(self) -> int:
        return self.window.kernel[0] * self.window.kernel[1] - self.remove_center

    @property
    def image_size(self) -> Sizes:
        return self.input.shape[1], self.input.shape[2]

    @property
    def output_size(self) -> Sizes:
        return self.offset.shape[1], self.offset.shape[2]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.input.shape[0], *self.output_size, self.input.shape[3])


def whole_scale(call: AggregateCall) -> int:
    """``offset_scale`` if it is a whole number, so that taps can be added as integers; else 0."""
    (kh, kw), _, _, (dh, dw) = call.window
    scale = call.offset_scale
    return int(scale) if scale == int(scale) and abs(scale) * max(kh * dh, kw * dw) <= 2**29 else 0


def check_limits(tensors: Sequence[Any], options: Sequence[Any]) -> None:
    input, *_ = tensors
    kernel, stride, padding, dilation, *_ = options
    window = make_window(kernel, stride, padding, dilation)
    if input.dim() == 4:
        _, height, width, channels = input.shape
        check_extents((height, width), (channels,), tuple([2 * one for one in window.padding]))


def validate(tensors: Sequence[Any], options: Sequence[Any], sizes: bool = True) -> AggregateCall:
    input, offset, mask = tensors
    kernel, stride, padding, dilation, groups, offset_scale, remove_center = options
    window = make_window(kernel, stride, padding, dilation)
    check_rank("input", input, "[batch, height, width, channels]")
    check_rank("offset", offset, "[batch, height, width, groups * taps * 2]")
    check_rank("mask", mask, "[batch, height, width, groups * taps]")
    check_dtypes(("input", "offset", "mask"), tensors)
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
            check_grid(name, tensor.shape[:3], input.shape[:3], window)
    scale, centreless = float(offset_scale), bool(remove_center)
    return AggregateCall(input, offset, mask, window, groups, scale, centreless, True, True, False)
