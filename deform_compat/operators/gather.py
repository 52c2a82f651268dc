"""Sampling in standard operators: a gather of each sample's neighbours, and a matrix product.

The image becomes a *table*, with one row of channels for each pixel and group. A sample is a
weighted sum of the rows of its *corners*, which are the pixels around it. The table includes a
border of zeros:

    0 0 0 0 0 0 0     A sample that is near the image has all its corners inside the border.
    0 0 0 0 0 0 0     Any other sample is moved to the table's first row, where all its corners
    0 0 a b c 0 0     are zeros. So no read needs a mask, and no NaN of the image leaks into a
    0 0 d e f 0 0     sample that is outside it.
    0 0 0 0 0 0 0
    0 0 0 0 0 0 0

Exported graphs hold these very operators, which explains their form:

- Runtimes are slow at elementwise work on tensors as large as the samples, and on short last axes.
- No tensor has a rank above 5, and ONNX opset 11, TensorRT and Core ML have every operator.
- No float holds a whole position, so a later tool may round the floats to float16 or int8.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import Sizes
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import example_sizes, untraced

BORDER = 2  # In pixels, on each side.
FAR = 2.0**30  # This offset leaves any image, and still fits a 32-bit integer.
# This is well below 2**31, because a saved graph may get larger images than its example.
_MOST_ROWS_FOR_INT32 = 2**26


class Axis(NamedTuple):
    """One coordinate of the samples, as two terms that broadcast together."""

    start: Tensor  # Integers: where each sample would lie without its offset.
    offset: Tensor


class Located(NamedTuple):
    """Where samples lie in the table. Every tensor has the samples' shape."""

    # The row of each corner. In two dimensions: top left, top right, bottom left and bottom right.
    rows: list[Tensor]
    rests: list[Tensor]  # The distance from the first corner along each axis, such as y and x.
    scale: Tensor | None  # The mask or the attention weights.
    # True where a sample counts as zero, whatever its rows hold. In a convolution, those are the
    # samples at exactly -1, which keep their rows for the sake of their slope.
    valueless: Tensor | None

    def weights(self, scale: Tensor | None = None) -> list[Tensor]:
        """Each corner's share of its sample, times ``scale`` if that is given."""
        first_axis, *other_axes = [(1 - rest, rest) for rest in self.rests]
        weights = [share if scale is None else scale * share for share in first_axis]
        for shares in other_axes:
            weights = [weight * share for weight in weights for share in shares]
        return weights

    def sums(self, table: Tensor, join: Callable[[list[Tensor]], Tensor]) -> Tensor:
        """Sums of scaled samples, as [N, outputs, channels].

        ``join`` takes a tensor for each corner, and lays them out as [N, outputs, groups, terms].
        """
        assert self.scale is not None
        # The scale comes last, so that int8 gives all corners' weights one range. Rounding then
        # only moves weight among the corners.
        weights = join(self.weights()) * join([self.scale] * len(self.rows))
        return weighted_sums(table, join(self.rows), weights)


def weighted_sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """From rows and weights as [N, outputs, groups, terms], to [N, outputs, channels]."""
    # index_select would need a flat index, and torch.export cannot prove that it unflattens.
    return (weights.unsqueeze(3) @ functional.embedding(rows, table)).flatten(2)


def table_of(image: Tensor, groups: int) -> Tensor:
    """The table of an image that has its channels last, such as [N, H, W, C]."""
    bordered = _bordered(image.to(working_dtype(image.dtype)))
    return bordered.reshape(-1, image.shape[-1] // groups)


def _bordered(image: Tensor) -> Tensor:
    if image.dim() == 5:
        # Above rank 4, MPS corrupts a pad whose rows reach 65,536 elements. So a volume's slices
        # get their borders first, and then its depth does.
        slices = _bordered(image.flatten(0, 1)).flatten(1)
        image = slices.reshape(image.shape[0], image.shape[1], slices.shape[1])
    pixel_axes = image.dim() - 2
    around_channels = (0, 0)
    return functional.pad(image, around_channels + (BORDER, BORDER) * pixel_axes)


def image_in(table: Tensor, images: int, size: Sizes) -> Tensor:
    """The reverse of ``table_of``, as a view."""
    bordered = table.view(images, *[length + 2 * BORDER for length in size], -1)
    inside = [slice(BORDER, -BORDER)] * len(size)
    return bordered[(slice(None), *inside)]


class _SplitOffset(NamedTuple):
    """The samples' offsets along one axis."""

    whole: Tensor  # Rounded down, but still in floating point.
    rest: Tensor  # From 0 to 1.
    is_near: Tensor  # Whether the sample reads the image, as far as this axis goes.
    is_on_edge: Tensor | None  # Whether it lands on exactly -1. It is None with ``zero_edge``.


def locate(
    table: Tensor,
    image_size: Sizes,
    axes: Sequence[Axis],
    group: Tensor,
    groups: int,
    mask: Tensor | None,
    zero_edge: bool,
) -> Located:
    """Finds the samples of a sliding window. They may have any layout that begins with the batch.

    ``group`` holds each sample's group, and ``groups`` is their number.
    """
    index = index_dtype(table)
    start_row = group.to(index)
    offsets = [_split(axis, length, zero_edge) for axis, length in zip(axes, image_size)]

    # A row's number is a sum with a term for each axis. The last axis has the shortest step.
    step = groups
    moves = []
    to_corners = [0]
    for number in reversed(range(len(axes))):
        start_row = start_row + ((axes[number].start + BORDER) * step).to(index)
        moves.append(offsets[number].whole.to(index) * step)
        to_corners += [distance + step for distance in to_corners]
        step = step * (image_size[number] + 2 * BORDER)
    image = _image_numbers(offsets[0].whole, table.device)
    row = sum(moves, start_row + (image * step).to(index))

    is_near = functools.reduce(both, [offset.is_near for offset in offsets])
    row = row * is_near.to(index)  # The other samples go to row 0.
    scale = None if mask is None else mask.to(table.dtype)
    edges = [offset.is_on_edge for offset in offsets if offset.is_on_edge is not None]
    is_on_edge = functools.reduce(torch.logical_or, edges) if edges else None
    return Located(
        rows=[row, *[row + distance for distance in to_corners[1:]]],
        rests=[offset.rest for offset in offsets],
        scale=scale,
        valueless=is_on_edge,
    )


def _image_numbers(samples: Tensor, device: torch.device) -> Tensor:
    """Each image's place in the batch, in a shape that broadcasts to that of ``samples``."""
    other_axes = [1] * (samples.dim() - 1)
    return torch.arange(samples.shape[0], device=device).reshape(-1, *other_axes)


def _split(axis: Axis, length: int, zero_edge: bool) -> _SplitOffset:
    """A NaN offset is not near the image, and its rest stays NaN.

    Runtimes disagree on what clamp, >= and <= do with NaN, so none of them is used.
    """
    # These are the offsets that reach -1 and ``length``. They are rounded only at a distance where
    # the offset itself is as coarse.
    low = (-1 - axis.start).to(axis.offset.dtype)
    high = (length - axis.start).to(axis.offset.dtype)
    if zero_edge:
        is_on_edge = None
        is_past_low = axis.offset > low
    else:
        is_on_edge = axis.offset == low
        is_past_low = torch.logical_or(axis.offset > low, is_on_edge)
    is_near = both(is_past_low, axis.offset < high)
    offset = axis.offset.masked_fill(axis.offset.abs() > FAR, 0)  # It must fit an integer.
    whole = offset.floor()
    return _SplitOffset(whole, offset - whole, is_near, is_on_edge)


def index_dtype(table: Tensor) -> torch.dtype:
    """The dtype for the numbers of its rows. It has 32 bits where it can, since that is quicker."""
    with untraced():
        known = example_sizes([table.shape[0]])
    if known is None:
        return torch.int64
    (rows,) = known
    return torch.int32 if rows < _MOST_ROWS_FOR_INT32 else torch.int64


def both(first: Tensor, second: Tensor) -> Tensor:
    """Stands for ``first & second``, since not all converters know the operators & and |."""
    return torch.logical_and(first, second)
