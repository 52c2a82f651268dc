"""Sampling in standard operators: a gather of each sample's neighbours, and a matrix product.

The image is a table with one row of channels per pixel and group, in a border of zeros. A sample
outside the image moves onto the border, so no read needs a mask and no NaN leaks into it.

Runtimes are slow at elementwise work on tensors as large as the samples, and on short last axes.
To stay exportable there is no tensor of rank above 5, and only what ONNX opset 11, TensorRT and
Core ML can do. No float holds a position, so a later tool may round them to float16 or int8.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import Sizes
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import example_sizes, untraced

BORDER = 2
FAR = 2.0**30  # an offset that leaves any image, and still fits a 32-bit integer


class Axis(NamedTuple):
    """One coordinate of the samples, as two terms that broadcast together."""

    start: Tensor  # in whole pixels
    offset: Tensor


class Located(NamedTuple):
    """All have the samples' shape."""

    rows: list[Tensor]  # of the table: top left, top right, bottom left and bottom right
    rests: list[Tensor]  # along y and x, from the first corner
    scale: Any  # each sample's mask or weight, or None
    valueless: Any  # those at exactly -1 that are kept for their slope, or None

    def weights(self, scale: Any = None) -> list[Tensor]:
        weights = [scale]
        for shares in [(1 - rest, rest) for rest in self.rests]:
            weights = [one if w is None else w * one for w in weights for one in shares]
        return weights

    def sums(self, table: Tensor, join: Callable[[list[Tensor]], Tensor]) -> Tensor:
        """``join`` gives [N, outputs, groups, terms], and the result is [N, outputs, channels]."""
        # Scaled last, so that int8 gives the corners one range: rounding moves weight among them.
        weights = join(self.weights()) * join([self.scale] * len(self.rows))
        return weighted_sums(table, join(self.rows), weights)


def weighted_sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    # index_select would need a flat index, and torch.export cannot prove that it unflattens.
    return (weights.unsqueeze(3) @ functional.embedding(rows, table)).flatten(2)


def table_of(image: Tensor, groups: int) -> Tensor:
    """From [N, H, W, C], or the like of another rank."""
    return _bordered(image.to(working_dtype(image.dtype))).reshape(-1, image.shape[-1] // groups)


def _bordered(image: Tensor) -> Tensor:
    if image.dim() == 5:  # above rank 4, MPS corrupts a pad whose rows reach 65,536 elements
        slices = _bordered(image.flatten(0, 1)).flatten(1)
        image = slices.reshape(image.shape[0], image.shape[1], slices.shape[1])
    return functional.pad(image, (0, 0, *[BORDER] * 2 * (image.dim() - 2)))


def image_in(table: Tensor, images: int, size: Sizes) -> Tensor:
    """The reverse of ``table_of``, as a view."""
    bordered = table.view(images, *[length + 2 * BORDER for length in size], -1)
    return bordered[:, BORDER:-BORDER, BORDER:-BORDER]


def locate(
    table: Tensor, call: Any, axes: Sequence[Axis], group: Tensor, groups: int, zero_edge: bool
) -> Located:
    """For a call with a window. Its samples may have any layout that begins with the batch."""
    index, step, steps = index_dtype(table), groups, [0]
    first, moves = group.to(index), []
    wholes, rests, insides, edges = zip(*map(_split, axes, call.image_size, [zero_edge] * 3))
    for axis, whole, length in [*zip(axes, wholes, call.image_size)][::-1]:
        first = first + ((axis.start + BORDER) * step).to(index)
        moves.append(whole.to(index) * step)
        steps, step = steps + [one + step for one in steps], step * (length + 2 * BORDER)
    image = torch.arange(whole.shape[0], device=table.device).reshape(-1, *[1] * (whole.dim() - 1))
    row = sum(moves, first + (image * step).to(index)) * functools.reduce(both, insides).to(index)
    scale = None if call.mask is None else call.mask.to(table.dtype)
    on_edge = None if zero_edge else functools.reduce(torch.logical_or, edges)
    return Located([row, *[row + step for step in steps[1:]]], list(rests), scale, on_edge)


def _split(axis: Axis, length: int, zero_edge: bool) -> tuple[Any, ...]:
    """The offset's whole part and the rest, whether it is in reach, and whether it lands on -1.

    A NaN is out of reach, and its rest stays NaN. Runtimes disagree on what clamp, >= and <= do
    with NaN, so none of them is used. A bound is rounded only where the offset is as coarse.
    """
    low, high = [(bound - axis.start).to(axis.offset.dtype) for bound in (-1, length)]
    on_edge, past = None if zero_edge else axis.offset == low, axis.offset > low
    inside = both(past if on_edge is None else torch.logical_or(past, on_edge), axis.offset < high)
    offset = axis.offset.masked_fill(axis.offset.abs() > FAR, 0)
    whole = offset.floor()
    return whole, offset - whole, inside, on_edge


def index_dtype(table: Tensor) -> torch.dtype:
    """32 bits are quicker. The margin is for a graph that will get larger images."""
    with untraced():
        (rows,) = example_sizes([table.shape[0]]) or [2**31]
    return torch.int32 if rows < 2**26 else torch.int64


def both(first: Tensor, second: Tensor) -> Tensor:
    return torch.logical_and(first, second)  # not all converters know the operators & and |
