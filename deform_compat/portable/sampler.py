"""Reads a tile's samples from the table, and takes gradients back through them."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import Sizes
from deform_compat.core.device import device_of
from deform_compat.operators.table import BORDER, FAR, Axis, Cells, Samples, corner_steps


class Sampler:
    """Values come as [samples, D]. Gradients of values may be any shape that broadcasts to
    the samples' shape plus [D]."""

    def __init__(self, table: Tensor, samples: Samples, size: Sizes) -> None:
        self._table, self._samples, self._size = table, samples, size
        self._cells = locate(samples.y, samples.x, samples.plane, size)

    def values(self, masked: bool = True, summed: int = 1) -> Tensor:
        """``summed`` adjacent samples are added together."""
        weights = self._cells.corner_weights(self._samples.mask if masked else None)
        return blend(self._table, self._corner_rows, weights, summed)

    def dot(self, values: Tensor, grad: Tensor) -> Tensor:
        return dot(values, grad, self._samples.shape)

    def position_gradients(self, grad: Tensor, zero_edge: bool) -> tuple[Tensor, Tensor]:
        y, x, mask, plane = self._samples
        cells = self._cells if zero_edge else locate(y, x, plane, self._size, keep_edge=True)
        rows = self._corner_rows if zero_edge else self._rows_of(cells)
        up, left = 1 - cells.down, 1 - cells.right
        along_y = self.dot(blend(self._table, rows, [-left, -cells.right, left, cells.right]), grad)
        along_x = self.dot(blend(self._table, rows, [-up, up, -cells.down, cells.down]), grad)
        return (along_y, along_x) if mask is None else (along_y.mul_(mask), along_x.mul_(mask))

    def add_table_gradient(self, grad: Tensor, grad_table: Tensor) -> None:
        row = self._cells.row.flatten().long()
        weights = self._cells.corner_weights(self._samples.mask)
        for step, weight in zip(corner_steps(self._size), weights):
            grad_table.index_add_(0, row + step, (grad * weight.unsqueeze(-1)).flatten(0, -2))

    @cached_property
    def _corner_rows(self) -> Tensor:
        return self._rows_of(self._cells)

    def _rows_of(self, cells: Cells) -> Tensor:
        return torch.stack([cells.row + step for step in corner_steps(self._size)], dim=-1)


def blend(table: Tensor, rows: Tensor, weights: list[Tensor], summed: int = 1) -> Tensor:
    """Weighted sums of four ``rows`` each, and of ``summed`` adjacent such sums."""
    if device_of(table).has_embedding_bag:
        return functional.embedding_bag(
            rows.view(-1, 4 * summed),
            table,
            per_sample_weights=torch.stack(weights, dim=-1).view(-1, 4 * summed),
            mode="sum",
        )
    total, *rest = (
        table.index_select(0, rows[..., corner].flatten()).mul_(weight.reshape(-1, 1))
        for corner, weight in enumerate(weights)
    )
    for part in rest:
        total += part
    return total if summed == 1 else total.unflatten(0, (-1, summed)).sum(dim=1)


def dot(values: Tensor, grad: Tensor, shape: torch.Size) -> Tensor:
    """For each sample, in that shape. Overwrites ``values``, which are [samples, D]."""
    values.view(*shape, -1).mul_(grad)
    return values.sum(dim=1).view(shape)  # above rank 4, MPS has summed the wrong axis


def locate(y: Axis, x: Axis, plane: Tensor, size: Sizes, keep_edge: bool = False) -> Cells:
    """``plane`` is each sample's image * groups + group, in the integer dtype to use for rows.

    A sample at exactly -1 is outside, unless ``keep_edge`` asks for torchvision's slope there.
    A NaN coordinate gets a row in the border and NaN weights.
    """
    top, down = _split(y, size[0], keep_edge)
    left, right = _split(x, size[1], keep_edge)
    line = size[1] + 2 * BORDER
    first = (plane * (size[0] + 2 * BORDER) + BORDER) * line + BORDER
    return Cells(top * line + left + first, down, right)


def _split(axis: Axis, length: int, keep_edge: bool) -> tuple[Tensor, Tensor]:
    """The pixel at or before each sample, and the distance from there."""
    # Not clamp or threshold, which on some devices turn a NaN into their bound.
    offset = axis.offset.masked_fill(axis.offset.abs() > FAR, -FAR)
    whole = offset.floor()
    rest = offset - whole
    pixel = whole.nan_to_num_(-FAR).to(axis.start.dtype).add_(axis.start)
    before = pixel < -1 if keep_edge else pixel + (rest > 0) < 0
    return pixel.masked_fill_(before | (pixel >= length), -BORDER), rest
