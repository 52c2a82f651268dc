"""The image as a table with one row of channels per pixel and group, in a border of zeros.

The border is two pixels wide, so a sample outside the image can be moved onto four zeros.
Nothing then needs a validity mask, and a NaN in the image cannot leak into such a sample.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import Pair
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import untraced

BORDER = 2
FAR = 2.0**30  # an offset that leaves any image, and still fits a 32-bit integer


class Axis(NamedTuple):
    """One coordinate of the samples, as two terms that broadcast together."""

    start: Tensor  # in whole pixels
    offset: Tensor


class Samples(NamedTuple):
    """Where to read the table. All have the offsets' shape, or broadcast to it."""

    y: Axis
    x: Axis
    mask: Tensor | None
    plane: Tensor  # image * groups + group

    @property
    def shape(self) -> torch.Size:
        return self.y.offset.shape


class Cells(NamedTuple):
    """For each sample, the table row of its top-left neighbour and its distance from there."""

    row: Tensor
    down: Tensor
    right: Tensor

    def corner_weights(self, scale: Tensor | None = None) -> list[Tensor]:
        """In the order of ``corner_steps``."""
        lower = self.down if scale is None else self.down * scale
        upper = (1 - self.down) if scale is None else (1 - self.down) * scale
        left = 1 - self.right
        return [upper * left, upper * self.right, lower * left, lower * self.right]


def make_table(image: Tensor) -> Tensor:
    """[N, groups, H, W, D] with any strides, to rows of D."""
    # At rank 4: above that, MPS silently corrupts a pad whose rows reach 65,536 elements.
    planes = image.to(working_dtype(image.dtype)).flatten(0, 1)
    return functional.pad(planes, (0, 0, *[BORDER] * 4)).flatten(0, 2).contiguous()


def crop_table(table: Tensor, shape: torch.Size) -> Tensor:
    """The inverse of ``make_table``, as a view."""
    images, groups, height, width, depth = shape
    padded = table.view(images, groups, height + 2 * BORDER, width + 2 * BORDER, depth)
    return padded[:, :, BORDER:-BORDER, BORDER:-BORDER]


def corner_steps(size: Pair) -> list[int]:
    """How many table rows each of the four neighbours lies past the top-left one."""
    line = size[1] + 2 * BORDER
    return [0, 1, line, line + 1]


def read_in_parts(
    image: Tensor, y: Axis, x: Axis, mask: Tensor | None, plane: Tensor, zero_edge: bool
) -> list[Tensor]:
    """From samples as [N, Ho, Wo, taps, groups] to their four neighbours' shares.

    Each part has about a quarter of the taps, as [N, Ho, Wo, 4 * its taps * groups, D]. The four
    are in one tensor so that int8 gives them one range: apart, a sample that rounding moves to the
    next cell may be clipped.

    For the decompositions, which leave derivatives to autograd. To stay exportable they have no
    tensor of rank above 5, and only what ONNX opset 11, TensorRT and Core ML can do. No float holds
    a position, so a later tool may round them all to float16 or int8.
    """
    with untraced():
        taps, groups = int(y.offset.shape[3]), int(y.offset.shape[4])

    def flat(tensor: Tensor) -> Tensor:
        """ONNX Runtime is several times slower on a last axis of one group."""
        return tensor.expand(*[-1] * (tensor.dim() - 2), taps, groups).flatten(-2)

    y, x = (Axis(flat(axis.start), axis.offset.flatten(3)) for axis in (y, x))
    table, (row, down, right) = _locate(image, y, x, flat(plane), zero_edge)
    steps = corner_steps((image.shape[2], image.shape[3]))
    parts, run = [], (taps + 3) // 4 * groups
    for first in range(0, taps * groups, run):
        part = slice(first, first + run)
        cells = Cells(row[..., part], down[..., part], right[..., part])
        rows = torch.cat([cells.row, *[cells.row + step for step in steps[1:]]], dim=3)
        weights = torch.cat(cells.corner_weights(), dim=3)
        if mask is not None:
            weights = weights * torch.cat([mask.flatten(3)[..., part]] * 4, dim=3)
        parts.append(weighted(table, rows, weights))
    return parts


def weighted(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    # index_select would need a flat index, and torch.export cannot prove that it unflattens.
    return functional.embedding(rows, table) * weights.unsqueeze(4)


def _locate(
    image: Tensor, y: Axis, x: Axis, plane: Tensor, zero_edge: bool
) -> tuple[Tensor, Cells]:
    height, width = image.shape[2], image.shape[3]
    table = make_table(image)
    top, down, y_inside = _split(*y, height, zero_edge)
    left, right, x_inside = _split(*x, width, zero_edge)
    line = width + 2 * BORDER
    row = top * line + left + ((plane * (height + 2 * BORDER) + BORDER) * line + BORDER)
    row = row * both(y_inside, x_inside).to(torch.int64)  # the table begins with four zeros
    if not zero_edge:
        # A sample at exactly -1 reads the image for its slope alone, with weight zero.
        # It reads a finite copy, or that zero would let a NaN into its value.
        on_edge = torch.logical_or(both(top == -1, down == 0), both(left == -1, right == 0))
        row = row + on_edge.to(torch.int64) * table.shape[0]
        table = torch.cat([table, table.nan_to_num(0.0, 0.0, 0.0)])
    return table, Cells(row, down, right)


def _split(
    start: Tensor, offset: Tensor, length: int, zero_edge: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The pixel at or before each sample, the distance from there, and whether it is in reach.

    A NaN is out of reach, and its distance stays NaN. Runtimes disagree on what clamp, >= and <=
    do with NaN, so none of them is used.
    """
    magnitude = offset.abs()
    offset = offset.masked_fill(magnitude > FAR, 0)
    whole = offset.floor()
    pixel, rest = whole.to(torch.int64) + start, offset - whole
    past_edge = (pixel + (rest > 0).to(torch.int64) > -1) if zero_edge else (pixel > -2)
    return pixel, rest, both(magnitude < FAR, both(past_edge, pixel < length))


def both(first: Tensor, second: Tensor) -> Tensor:
    return torch.logical_and(first, second)  # not all converters know the operators & and |
