"""The image as a table with one row of channels per pixel and group, in a border of zeros.

The border is two pixels wide, so a sample outside the image can be moved onto four zeros.
Nothing then needs a validity mask, and a NaN in the image cannot leak into such a sample.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.calls import Pair, working_dtype

BORDER = 2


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
    padded = functional.pad(image.to(working_dtype(image.dtype)), (0, 0, *[BORDER] * 4))
    return padded.flatten(0, 3).contiguous()


def crop_table(table: Tensor, shape: torch.Size) -> Tensor:
    """The inverse of ``make_table``, as a view."""
    images, groups, height, width, depth = shape
    padded = table.view(images, groups, height + 2 * BORDER, width + 2 * BORDER, depth)
    return padded[:, :, BORDER:-BORDER, BORDER:-BORDER]


def corner_steps(size: Pair) -> list[int]:
    """How many table rows each of the four neighbours lies past the top-left one."""
    line = size[1] + 2 * BORDER
    return [0, 1, line, line + 1]


def locate(y: Tensor, x: Tensor, plane: Tensor, size: Pair, keep_edge: bool = False) -> Cells:
    """``plane`` is each sample's image * groups + group, in the integer dtype to use for rows.

    A sample at exactly -1 is outside, unless ``keep_edge`` asks for torchvision's slope there.
    A NaN coordinate gets a row in the border and NaN weights.
    """
    top, down = _split(y, size[0], keep_edge, plane.dtype)
    left, right = _split(x, size[1], keep_edge, plane.dtype)
    line = size[1] + 2 * BORDER
    first = (plane * (size[0] + 2 * BORDER) + BORDER) * line + BORDER
    return Cells(top * line + left + first, down, right)


def _split(
    coordinate: Tensor, length: int, keep_edge: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    if not keep_edge:
        coordinate = functional.threshold(coordinate, -1.0, -2.0)
    coordinate = coordinate.clamp(-2, length)
    whole = coordinate.detach().floor()
    return whole.nan_to_num(-2.0).to(dtype), coordinate - whole
