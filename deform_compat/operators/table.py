"""The image as a table with one row of channels per pixel and group, in a border of zeros.

The border is two pixels wide, so a sample outside the image can be moved onto four zeros.
Nothing then needs a validity mask, and a NaN in the image cannot leak into such a sample.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import Sizes
from deform_compat.core.dtypes import working_dtype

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


def corner_steps(size: Sizes) -> list[int]:
    """How many table rows each of the four neighbours lies past the top-left one."""
    line = size[1] + 2 * BORDER
    return [0, 1, line, line + 1]
