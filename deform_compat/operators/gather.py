"""What the decompositions share: a gather of each sample's neighbours, and a matrix product.

Runtimes are slow at elementwise work on tensors as large as the samples, and on short last axes.
To stay exportable there is no tensor of rank above 5, and only what ONNX opset 11, TensorRT and
Core ML can do. No float holds a position, so a later tool may round them to float16 or int8.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import example_sizes, untraced
from deform_compat.operators.table import BORDER, FAR, Axis, Cells


def weighted_sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """From [N, outputs, groups, terms] twice, to [N, outputs, groups * D]."""
    # index_select would need a flat index, and torch.export cannot prove that it unflattens.
    return (weights.unsqueeze(3) @ functional.embedding(rows, table)).flatten(2)


def corner_weights(cells: Cells, scale: Tensor, join: Callable[..., Tensor]) -> Tensor:
    """Scaled after ``join``, so that int8 gives the four one range: rounding moves weight about."""
    return join(cells.corner_weights()) * join([scale] * 4)


def locate(
    image: Tensor, y: Axis, x: Axis, group: Tensor, groups: int, zero_edge: bool
) -> tuple[Tensor, list[Tensor], Cells]:
    """From [N, H, W, C]: its table, and each corner's rows. Samples are of any layout, N first."""
    images, height, width, channels = image.shape
    padded = functional.pad(image.to(working_dtype(image.dtype)), (0, 0, *[BORDER] * 4))
    table, line = padded.reshape(-1, channels // groups), (width + 2 * BORDER) * groups
    index = index_dtype(table)
    top, down, y_inside, y_on_edge = _split(y, height, zero_edge, index)
    left, right, x_inside, x_on_edge = _split(x, width, zero_edge, index)
    image_number = torch.arange(images, device=image.device).reshape(-1, *[1] * (top.dim() - 1))
    first = (image_number * (height + 2 * BORDER) + y.start + BORDER) * line + group
    row = top * line + first.to(index) + (left + (x.start + BORDER).to(index)) * groups
    row = row * both(y_inside, x_inside).to(index)  # the table begins with four zeros
    if y_on_edge is not None:
        # A sample at exactly -1 reads the image for its slope alone, with weight zero.
        # It reads a finite copy, or that zero would let a NaN into its value.
        row = row + torch.logical_or(y_on_edge, x_on_edge).to(index) * table.shape[0]
        table = torch.cat([table, table.nan_to_num(0.0, 0.0, 0.0)])
    return table, [row, row + groups, row + line, row + (line + groups)], Cells(row, down, right)


def _split(axis: Axis, length: int, zero_edge: bool, index: torch.dtype) -> tuple[Any, ...]:
    """The offset's whole part and the rest, whether it is in reach, and whether it lands on -1.

    A NaN is out of reach, and its rest stays NaN. Runtimes disagree on what clamp, >= and <= do
    with NaN, so none of them is used. A bound is rounded only where the offset is as coarse.
    """
    low, high = [(bound - axis.start).to(axis.offset.dtype) for bound in (-1, length)]
    on_edge = None if zero_edge else axis.offset == low
    past_edge = (
        axis.offset > low if on_edge is None else torch.logical_or(axis.offset > low, on_edge)
    )
    offset = axis.offset.masked_fill(axis.offset.abs() > FAR, 0)
    whole = offset.floor()
    return whole.to(index), offset - whole, both(past_edge, axis.offset < high), on_edge


def index_dtype(table: Tensor) -> torch.dtype:
    """32 bits are quicker. The margin is for a graph that will get larger images."""
    with untraced():
        (rows,) = example_sizes([table.shape[0]]) or [2**31]
    return torch.int32 if rows < 2**26 else torch.int64


def both(first: Tensor, second: Tensor) -> Tensor:
    return torch.logical_and(first, second)  # not all converters know the operators & and |
