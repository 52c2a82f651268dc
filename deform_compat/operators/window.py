"""The sliding window, which the convolution and the aggregation share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from deform_compat.core.arguments import AXES, Sizes, as_int, as_sizes
from deform_compat.core.torch_state import example_sizes
from deform_compat.operators.base import Call

_LONGEST_FLOAT32_SIDE = 2**14  # at its end, a position is rounded to a thousandth of a pixel

# For ``check``. Each has one feature that a kernel may get wrong.
CASES: dict[str, dict[str, Any]] = {
    "3x3": {},
    "zero offsets": {"spread": 0.0, "size": (7, 33)},
    "1x1 kernel": {"kernel": 1, "padding": 0},
    "unequal kernel and padding": {"kernel": (2, 5), "padding": (0, 2)},
    "stride": {"stride": (2, 3), "size": (11, 17)},
    "dilation": {"dilation": (2, 3), "padding": (2, 3)},
    "wide image": {"batch": 1, "size": (2, 250)},
    "whole-number offsets": {"spread": 4.0, "whole": True},
}
# With 256 channels, a row has the 65,536 values at which several MPS operators have gone wrong.
# The stride keeps the reference quick.
WIDE_ROWS: dict[str, Any] = {"batch": 1, "size": (3, 260), "stride": (2, 13)}


class Window(NamedTuple):
    """Each has a number for each axis, such as (height, width)."""

    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes

    def output_size(self, *size: int) -> Sizes:
        return tuple([self._output_length(length, axis) for axis, length in enumerate(size)])

    def _output_length(self, length: int, axis: int) -> int:
        room = length + 2 * self.padding[axis] - self.dilation[axis] * (self.kernel[axis] - 1) - 1
        # Truncating, like the C++ division in torchvision and the extensions.
        return (room // self.stride[axis] if room >= 0 else -(-room // self.stride[axis])) + 1

    def starts(self, axis: int, first: int, count: int, device: torch.device) -> Tensor:
        """Where the windows of ``count`` output pixels begin, from pixel ``first``."""
        stride = self.stride[axis]
        return steps(count, stride, device) + (first * stride - self.padding[axis])


class WindowCall(Call, Protocol):
    @property
    def window(self) -> Window: ...
    @property
    def zero_edge(self) -> bool: ...  # no offset gradient at coordinate -1, unlike torchvision
    @property
    def taps(self) -> int: ...
    @property
    def image_size(self) -> Sizes: ...
    @property
    def output_size(self) -> Sizes: ...


class Sample(NamedTuple):
    """What the random calls of both operators have in common."""

    batch: int = 2
    size: Any = (7, 9)
    kernel: Any = 3
    stride: Any = 1
    padding: Any = 1
    dilation: Any = 1
    spread: float = 2.0  # bounds the offsets
    whole: bool = False  # rounds them
    dtype: torch.dtype = torch.float32
    offset_dtype: torch.dtype | None = None  # and the mask's
    device: torch.device | str = "cpu"
    seed: int = 0

    def geometry(self, rank: int = 2) -> tuple[Window, Sizes, Sizes]:
        """The window, and the size of the input and of the output."""
        window = make_window(self.kernel, self.stride, self.padding, self.dilation, rank)
        size = (self.size,) * rank if isinstance(self.size, int) else self.size
        return window, size, tuple(max(length, 0) for length in window.output_size(*size))


def too_long_for_float32(call: WindowCall) -> list[str]:
    """The reason to decline of a kernel that holds positions in float32."""
    height, width = call.image_size
    is_symbolic = type(height) is not int or type(width) is not int
    longest = max(example_sizes((height, width)) or [0]) if is_symbolic else max(height, width)
    if longest <= _LONGEST_FLOAT32_SIDE or call.input.dtype == torch.float64:
        return []
    return [f"its positions are inexact on a side above {_LONGEST_FLOAT32_SIDE}, got {longest}"]


def steps(count: int, step: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device) * step


def make_window(kernel: Any, stride: Any, padding: Any, dilation: Any, rank: int = 2) -> Window:
    kernel = as_sizes("kernel_size", kernel, 1, rank=rank)
    dilation = as_sizes("dilation", dilation, 1, rank=rank)
    taps = 1
    for side, step in zip(kernel, dilation):
        taps = as_int("the number of the kernel's taps", taps * side, 1)
        as_int("dilation * (kernel size - 1)", step * (side - 1), 0)
    stride = as_sizes("stride", stride, 1, rank=rank)
    return Window(kernel, stride, as_sizes("padding", padding, 0, rank=rank), dilation)


def check_extents(image: Sequence[int], channels: Sequence[int], padding: Sizes) -> None:
    """The limits on an image's sides, and on each count of channels. ``padding`` is both ends'."""
    for count in example_sizes(channels) or ():
        as_int("the number of channels", count, 0)
    axes = AXES[len(image)].split(", ")
    for axis, length, added in zip(axes, example_sizes(image) or (), padding):
        as_int(f"the input's {axis} with its padding", length + added, 0)


def check_grid(name: str, found: Sequence[int], input: Sequence[int], window: Window) -> None:
    """Each is a batch and an image's size: of a tensor with an entry per output; the input's."""
    sizes = example_sizes([*found, *input])
    if sizes is None:
        return
    (images, *grid), (batch, *image) = sizes[: len(found)], sizes[len(found) :]
    axes = AXES[len(image)].split(", ")
    size = window.output_size(*image)
    if min(size) <= 0:
        raise RuntimeError(
            f"Calculated output size too small: {size} from input size {tuple(image)} and "
            f"{window}. The padded input is smaller than the dilated kernel."
        )
    if images != batch:
        raise RuntimeError(f"invalid batch size of {name}: got {images}, the input has {batch}")
    if tuple(grid) != size:
        raise RuntimeError(
            f"{name} has {' and '.join(axes)} {tuple(grid)}, expected the output's {size}, from "
            f"input size {tuple(image)} and {window}. The layer that predicts {name} needs the "
            f"same window."
        )
