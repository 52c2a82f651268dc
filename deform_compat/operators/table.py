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

BORDER = 2


class Samples(NamedTuple):
    """Where to read the table. All have one shape, or broadcast to it."""

    y: Tensor
    x: Tensor
    mask: Tensor | None
    plane: Tensor  # image * groups + group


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


def read_all(image: Tensor, samples: Samples, zero_edge: bool) -> Tensor:
    """From samples as [N, Ho, Wo, taps, groups] to their values as [N, Ho, Wo, taps * groups, D].

    For the plain forms. It holds every sample at once, and autograd gives its derivatives. To stay
    exportable it has no tensor of rank above 5, and only what ONNX opset 11 and TensorRT can do.
    """
    height, width = image.shape[2], image.shape[3]
    table = make_table(image)
    top, down = _split(samples.y, height, zero_edge)
    left, right = _split(samples.x, width, zero_edge)
    row = (samples.plane * (height + 2 * BORDER) + top) * (width + 2 * BORDER) + left
    if not zero_edge:
        # A sample at exactly -1 reads the image for its slope alone, with weight zero.
        # It reads a finite copy, or that zero would let a NaN into its value.
        row = row + ((samples.y == -1) | (samples.x == -1)) * table.shape[0]
        table = torch.cat([table, table.nan_to_num(0.0, 0.0, 0.0)])
    weights = Cells(row, down, right).corner_weights(samples.mask)
    row = row.flatten(3)
    # index_select would need a flat index, and torch.export cannot prove that it unflattens.
    first, *rest = (
        functional.embedding(row + step, table) * weight.flatten(3).unsqueeze(4)
        for step, weight in zip(corner_steps((height, width)), weights)
    )
    return first + rest[0] + rest[1] + rest[2]


def _split(coordinate: Tensor, length: int, zero_edge: bool) -> tuple[Tensor, Tensor]:
    """The pixel at or before each coordinate, counted from the table's border, and the rest.

    A sample outside the image moves into the border. So does a NaN, whose rest stays NaN.
    Runtimes disagree on what clamp, >= and <= do with NaN, so none of them is used.
    """
    outside = (coordinate < -1) | (coordinate > length)
    if zero_edge:
        outside = outside | (coordinate == -1)
    coordinate = coordinate.masked_fill(outside, -BORDER)
    whole = coordinate.detach().floor().masked_fill(~(coordinate > -BORDER), -BORDER)
    return whole.to(torch.int64) + BORDER, coordinate - whole
