"""Reads located samples from the table, and takes gradients back through them.

D is the channels of one sample. ``grad`` is the gradient of the samples' values. It may have any
shape that broadcasts to the samples' shape followed by D.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.device import device_of
from deform_compat.operators.gather import Located


class Slopes(NamedTuple):
    """The gradients of each sample's position, in pixels, and of its scale."""

    along: list[Tensor]  # For each axis, such as y and x.
    scale: Tensor


def values(table: Tensor, samples: Located, summed: int = 1) -> Tensor:
    """The scaled samples as [sums, D], where each sum has ``summed`` adjacent samples."""
    weights = samples.weights(samples.scale)
    if device_of(table).has_embedding_bag:
        bag_size = len(samples.rows) * summed
        bag_rows = torch.stack(samples.rows, -1).reshape(-1, bag_size)
        bag_weights = torch.stack(weights, -1).reshape(-1, bag_size)
        return functional.embedding_bag(bag_rows, table, per_sample_weights=bag_weights, mode="sum")
    total, *other_corners = [
        table.index_select(0, rows.flatten()).mul_(weight.reshape(-1, 1))
        for rows, weight in zip(samples.rows, weights)
    ]
    for corner in other_corners:
        total += corner
    if summed > 1:
        total = total.unflatten(0, (-1, summed)).sum(dim=1)
    return total


def add_table_gradient(grad_table: Tensor, samples: Located, grad: Tensor) -> None:
    for rows, weight in zip(samples.rows, samples.weights(samples.scale)):
        shares = grad * weight.contiguous().unsqueeze(-1)
        grad_table.index_add_(0, rows.flatten().long(), shares.flatten(0, -2))
        del shares  # Otherwise two such buffers would be alive at once.


def slopes(table: Tensor, samples: Located, grad: Tensor) -> Slopes:
    """Takes the axes from the last to the first. Each step halves the lists of corners."""
    values = [_dot_with_rows(grad, table, rows) for rows in samples.rows]
    slopes_by_axis: list[list[Tensor]] = []
    for rest in reversed(samples.rests):
        differences = _differences(values)
        later_axes = [_between(one, _differences(one), rest) for one in slopes_by_axis]
        slopes_by_axis = [differences, *later_axes]
        values = _between(values, differences, rest)
    (value,) = values
    if samples.valueless is not None:
        value = value.masked_fill(samples.valueless, 0)

    scale = 1 if samples.scale is None else samples.scale
    return Slopes(along=[slope * scale for (slope,) in slopes_by_axis], scale=value)


def _differences(corners: list[Tensor]) -> list[Tensor]:
    """Within each pair of corners that are neighbours along the last axis."""
    return [second - first for first, second in zip(corners[::2], corners[1::2])]


def _between(corners: list[Tensor], differences: list[Tensor], rest: Tensor) -> list[Tensor]:
    """Each pair's value at the sample."""
    return [first + rest * difference for first, difference in zip(corners[::2], differences)]


def _dot_with_rows(grad: Tensor, table: Tensor, rows: Tensor) -> Tensor:
    """For each sample, the sum over D of its gradient times its row of the table."""
    products = table.index_select(0, rows.flatten())
    products.view(*rows.shape, -1).mul_(grad)
    # The sum is of a matrix, because above rank 4 MPS has summed the wrong axis.
    return products.sum(dim=1).view(rows.shape)
