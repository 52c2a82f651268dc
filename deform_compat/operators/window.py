"""The sliding window, which the convolution and the aggregation share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from deform_compat.core.arguments import Pair, as_int, as_pair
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
    """Every pair is (height, width)."""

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

    def starts(
        self, axis: int, first: int, count: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Where the windows of ``count`` output pixels begin, from pixel ``first``."""
        return steps(count, self.stride[axis], dtype, device) + (
            first * self.stride[axis] - self.padding[axis]
        )


class WindowCall(Call, Protocol):
    @property
    def window(self) -> Window: ...
    @property
    def zero_edge(self) -> bool: ...  # no offset gradient at coordinate -1, unlike torchvision
    @property
    def taps(self) -> int: ...
    @property
    def image_size(self) -> Pair: ...
    @property
    def output_size(self) -> Pair: ...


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

    def geometry(self) -> tuple[Window, Pair, tuple[int, ...]]:
        """The window, and the size of the input and of the output."""
        window = make_window(self.kernel, self.stride, self.padding, self.dilation)
        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        return window, size, tuple(max(length, 0) for length in window.output_size(*size))


def too_long_for_float32(call: WindowCall) -> list[str]:
    """The reason to decline of a kernel that holds positions in float32."""
    height, width = call.image_size
    is_symbolic = type(height) is not int or type(width) is not int
    longest = max(example_sizes((height, width)) or [0]) if is_symbolic else max(height, width)
    if longest <= _LONGEST_FLOAT32_SIDE or call.input.dtype == torch.float64:
        return []
    return [f"its positions are inexact on a side above {_LONGEST_FLOAT32_SIDE}, got {longest}"]


def steps(count: int, step: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(count, device=device).to(dtype) * step


def make_window(kernel: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    kernel, dilation = as_pair("kernel_size", kernel, 1), as_pair("dilation", dilation, 1)
    as_int("the kernel's height times its width", kernel[0] * kernel[1], 1)
    for side, step in zip(kernel, dilation):
        as_int("dilation * (kernel size - 1)", step * (side - 1), 0)
    return Window(kernel, as_pair("stride", stride, 1), as_pair("padding", padding, 0), dilation)


def check_grid(name: str, found: Sequence[int], input: Sequence[int], window: Window) -> None:
    """Each is a (batch, height, width): of a tensor with an entry per output pixel; the input's."""
    sizes = example_sizes([*found, *input])
    if sizes is None:
        return
    images, rows, columns, batch, height, width = sizes
    as_int("the input's height with its padding", height + 2 * window.padding[0], 0)
    as_int("the input's width with its padding", width + 2 * window.padding[1], 0)
    size = window.output_size(height, width)
    if size[0] <= 0 or size[1] <= 0:
        raise RuntimeError(
            f"Calculated output size too small: {size} from input size {height, width} and "
            f"{window}. The padded input is smaller than the dilated kernel."
        )
    if images != batch:
        raise RuntimeError(f"invalid batch size of {name}: got {images}, the input has {batch}")
    if rows != size[0] or columns != size[1]:
        raise RuntimeError(
            f"{name} has height and width {rows, columns}, expected the output's {size}, from "
            f"input size {height, width} and {window}. The layer that predicts {name} needs the "
            f"same window."
        )
