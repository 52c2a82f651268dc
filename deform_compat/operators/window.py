"""The sliding window, which the convolution and the aggregation share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Union

import torch
from torch import Tensor

from deform_compat.core.arguments import AXES, Sizes, as_int, as_sizes
from deform_compat.core.torch_state import example_sizes
from deform_compat.operators.base import Call, SampleOptions

IntOrSizes = Union[int, Sequence[int]]  # One number for every axis, or a number for each.

_LONGEST_FLOAT32_SIDE = 2**14  # At its end, a position is rounded to a thousandth of a pixel.

# Layers for ``check``. Each has one feature that a kernel may get wrong.
CASES: dict[str, SampleOptions] = {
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
WIDE_ROWS: SampleOptions = {"batch": 1, "size": (3, 260), "stride": (2, 13)}


class Window(NamedTuple):
    """Each field has a number for each axis, such as (height, width)."""

    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes

    def output_size(self, *size: int) -> Sizes:
        spans = self.spans()
        return tuple(
            [self._output_length(length, spans[axis], axis) for axis, length in enumerate(size)]
        )

    def spans(self) -> Sizes:
        """For each axis, the distance from the kernel's first tap to its last."""
        return tuple([step * (side - 1) for side, step in zip(self.kernel, self.dilation)])

    def longest_dilated_side(self) -> int:
        return max([side * step for side, step in zip(self.kernel, self.dilation)])

    def _output_length(self, length: int, span: int, axis: int) -> int:
        stride = self.stride[axis]
        room = length + 2 * self.padding[axis] - span - 1  # The window slides so far.
        if room >= 0:
            return room // stride + 1
        # The C++ division in torchvision and the extensions rounds towards zero. So a kernel that
        # overhangs the input by less than a stride still gives one pixel.
        overhang = -room
        return 1 - overhang // stride

    def starts(self, axis: int, first: int, count: int, device: torch.device) -> Tensor:
        """Where the windows of ``count`` output pixels begin, from pixel ``first``."""
        stride = self.stride[axis]
        return steps(count, stride, device) + (first * stride - self.padding[axis])


class WindowCall(Call, Protocol):
    """What the calls of both operators have in common. ``ConvCall`` describes the fields."""

    @property
    def window(self) -> Window: ...
    @property
    def zero_edge(self) -> bool: ...
    @property
    def taps(self) -> int: ...
    @property
    def image_size(self) -> Sizes: ...
    @property
    def output_size(self) -> Sizes: ...


class Sample(NamedTuple):
    """The options that the random calls of both operators have in common."""

    batch: int = 2
    size: IntOrSizes = (7, 9)
    kernel: IntOrSizes = 3
    stride: IntOrSizes = 1
    padding: IntOrSizes = 1
    dilation: IntOrSizes = 1
    spread: float = 2.0  # The largest offset, in pixels.
    whole: bool = False  # Whether the offsets are whole numbers.
    dtype: torch.dtype = torch.float32
    offset_dtype: torch.dtype | None = None  # The mask has it too.
    device: torch.device | str = "cpu"
    seed: int = 0

    def geometry(self, rank: int = 2) -> tuple[Window, Sizes, Sizes]:
        """The window, the size of the input, and the size of the output."""
        window = make_window(self.kernel, self.stride, self.padding, self.dilation, rank)
        image_size = (self.size,) * rank if isinstance(self.size, int) else tuple(self.size)
        output_size = tuple(max(length, 0) for length in window.output_size(*image_size))
        return window, image_size, output_size


def too_long_for_float32(call: WindowCall) -> list[str]:
    """The reason to decline of a kernel that holds positions in float32."""
    height, width = call.image_size
    if type(height) is int and type(width) is int:  # A shortcut for the usual case.
        longest = max(height, width)
    else:
        longest = max(example_sizes((height, width)) or [0])
    if longest <= _LONGEST_FLOAT32_SIDE or call.input.dtype == torch.float64:
        return []
    return [f"its positions are inexact on a side above {_LONGEST_FLOAT32_SIDE}, got {longest}"]


def steps(count: int, step: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device) * step


def make_window(
    kernel: object, stride: object, padding: object, dilation: object, rank: int = 2
) -> Window:
    """Validates a user's arguments. Each may be one integer, or one for each axis."""
    sides = as_sizes("kernel_size", kernel, minimum=1, rank=rank)
    dilations = as_sizes("dilation", dilation, minimum=1, rank=rank)
    taps = 1
    for side, step in zip(sides, dilations):
        taps = as_int("the number of the kernel's taps", taps * side, minimum=1)
        # This only raises if the span is past the limit.
        as_int("dilation * (kernel size - 1)", step * (side - 1), minimum=0)
    return Window(
        kernel=sides,
        stride=as_sizes("stride", stride, minimum=1, rank=rank),
        padding=as_sizes("padding", padding, minimum=0, rank=rank),
        dilation=dilations,
    )


def check_extents(image: Sequence[int], channels: Sequence[int], padding: Sequence[int]) -> None:
    """The limits on an image's sides, and on each count of channels.

    ``padding`` has what is added to each side, at both ends together.
    """
    for count in example_sizes(channels) or ():
        as_int("the number of channels", count, minimum=0)
    axes = AXES[len(image)].split(", ")
    for axis, length, added in zip(axes, example_sizes(image) or (), padding):
        as_int(f"the input's {axis} with its padding", length + added, minimum=0)


def check_grid(name: str, found: Sequence[int], input: Sequence[int], window: Window) -> None:
    """Checks that a tensor has an entry for each output pixel.

    ``found`` is that tensor's batch and sides, and ``input`` is the input's.
    """
    found_sizes = example_sizes(found)
    input_sizes = example_sizes(input)
    if found_sizes is None or input_sizes is None:
        return
    images, *grid = found_sizes
    batch, *image = input_sizes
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
