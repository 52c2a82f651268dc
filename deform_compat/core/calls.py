"""Validated calls: all that a back end needs to know, with every shape already checked.

``input``, ``weight`` and ``bias`` share one floating dtype. ``offset`` and ``mask`` each have that
dtype too, or float32 if it is a half type. Any tensor may have any strides.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional, TypeVar, Union

import torch
from torch import Tensor

Pair = tuple[int, int]
Tensors = tuple[Optional[Tensor], ...]

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of coordinates and sums."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Window(NamedTuple):
    """The sliding window. Every pair is (height, width)."""

    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair

    def output_size(self, height: int, width: int) -> Pair:
        return self._output_length(height, 0), self._output_length(width, 1)

    def _output_length(self, length: int, axis: int) -> int:
        room = length + 2 * self.padding[axis] - self.dilation[axis] * (self.kernel[axis] - 1) - 1
        # Truncating, like the C++ division in torchvision and the extensions.
        return (room // self.stride[axis] if room >= 0 else -(-room // self.stride[axis])) + 1


class ConvCall(NamedTuple):
    """A deformable convolution, in torchvision's layout."""

    input: Tensor  # [N, C, H, W]
    offset: Tensor  # [N, offset_groups * taps * 2, Ho, Wo], as (y, x)
    weight: Tensor  # [O, C / groups, kh, kw]
    bias: Tensor | None  # [O]
    mask: Tensor | None  # [N, offset_groups * taps, Ho, Wo]
    window: Window
    groups: int
    offset_groups: int
    zero_edge: bool = False  # no offset gradient at coordinate -1, unlike torchvision
    fast: bool = False
    training: bool = False  # a backward may follow

    @property
    def operator(self) -> str:
        return "deform_conv2d"

    @property
    def tensors(self) -> Tensors:
        """Gradients come in this order too."""
        return self.input, self.offset, self.weight, self.bias, self.mask

    def with_tensors(self, tensors: Sequence[Any]) -> ConvCall:
        return ConvCall._make((*tensors, *self[5:]))

    @property
    def taps(self) -> int:
        return self.window.kernel[0] * self.window.kernel[1]

    @property
    def image_size(self) -> Pair:
        return self.input.shape[2], self.input.shape[3]

    @property
    def output_size(self) -> Pair:
        return self.offset.shape[2], self.offset.shape[3]

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return (self.input.shape[0], self.weight.shape[0], *self.output_size)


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
    def operator(self) -> str:
        return "deform_aggregate"

    @property
    def tensors(self) -> Tensors:
        return self.input, self.offset, self.mask

    def with_tensors(self, tensors: Sequence[Any]) -> AggregateCall:
        return AggregateCall._make((*tensors, *self[3:]))

    @property
    def taps(self) -> int:
        return self.window.kernel[0] * self.window.kernel[1] - self.remove_center

    @property
    def image_size(self) -> Pair:
        return self.input.shape[1], self.input.shape[2]

    @property
    def output_size(self) -> Pair:
        return self.offset.shape[1], self.offset.shape[2]

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return (self.input.shape[0], *self.output_size, self.input.shape[3])


Call = Union[ConvCall, AggregateCall]
CallT = TypeVar("CallT", ConvCall, AggregateCall)


def tensor_names(call: Call) -> tuple[str, ...]:
    return call._fields[: len(call.tensors)]


def describe(call: Call) -> str:
    """One line with the device, dtype and shapes, for logs and errors."""
    shapes = ", ".join(
        f"{name} {'x'.join(map(str, tensor.shape))}"
        for name, tensor in zip(tensor_names(call), call.tensors)
        if tensor is not None
    )
    return f"{call.operator} on {call.input.device}, {dtype_name(call.input.dtype)} ({shapes})"
