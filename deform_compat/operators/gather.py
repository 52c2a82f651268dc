"""What the decompositions share: a gather of each sample's neighbours, and a matrix product.

Runtimes are slow at elementwise work on tensors as large as the samples, and on short last axes.
To stay exportable there is no tensor of rank above 5, and only what ONNX opset 11, TensorRT and
Core ML can do. No float holds a position, so a later tool may round them to float16 or int8.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import example_sizes, untraced
from deform_compat.operators.table import BORDER, FAR, Axis


def weighted_sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """From [N, outputs, groups, terms] twice, to [N, outputs, groups * D]."""
    # index_select would need a flat index, and torch.export cannot prove that it unflattens.
    return (weights.unsqueeze(3) @ functional.embedding(rows, table)).flatten(2)


def scaled(weights: list[Tensor], scale: Tensor, join: Callable[..., Tensor]) -> Tensor:
    """After ``join``, so that int8 gives the corners one range: rounding moves weight about."""
    return join(weights) * join([scale] * len(weights))


def locate(
    image: Tensor, axes: Sequence[Axis], group: Tensor, groups: int, zero_edge: bool
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """From [N, H, W, C]: its table, and each corner's rows and weights. Samples have N first."""
    images, *size, channels = image.shape
    table = _bordered(image.to(working_dtype(image.dtype))).reshape(-1, channels // groups)
    index, step, steps, first = index_dtype(table), groups, [0], group
    moves, insides, edges, weights = (list[Tensor]() for _ in range(4))
    for axis, length in zip(axes[::-1], size[::-1]):
        whole, rest, inside, on_edge = _split(axis, length, zero_edge, index)
        moves, insides, edges = [*moves, whole * step], [*insides, inside], [*edges, on_edge]
        shares = [1 - rest, rest]
        weights = [share * w for share in shares for w in weights] if weights else shares
        steps, first = steps + [s + step for s in steps], first + (axis.start + BORDER) * step
        step = step * (length + 2 * BORDER)
    image_number = torch.arange(images, device=image.device).reshape(-1, *[1] * (whole.dim() - 1))
    row = sum(moves, (first + image_number * step).to(index))
    row = row * functools.reduce(both, insides).to(index)  # the table begins with zeros
    if not zero_edge:
        # A sample at exactly -1 reads the image for its slope alone, with weight zero.
        # It reads a finite copy, or that zero would let a NaN into its value.
        row = row + functools.reduce(torch.logical_or, edges).to(index) * table.shape[0]
        table = torch.cat([table, table.nan_to_num(0.0, 0.0, 0.0)])
    return table, [row, *[row + step for step in steps[1:]]], weights


def _bordered(image: Tensor) -> Tensor:
    if image.dim() == 5:  # at which rank MPS may corrupt a pad
        image = _bordered(image.flatten(0, 1)).reshape(image.shape[0], image.shape[1], -1)
    return functional.pad(image, (0, 0, *[BORDER] * 2 * (image.dim() - 2)))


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
