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

_CORNERS = 4


class Slopes(NamedTuple):
    """The gradients of each sample's position, in pixels, and of its scale."""

    y: Tensor
    x: Tensor
    scale: Tensor


def values(table: Tensor, samples: Located, summed: int = 1) -> Tensor:
    """The scaled samples as [sums, D], where each sum has ``summed`` adjacent samples."""
    weights = samples.weights(samples.scale)
    if device_of(table).has_embedding_bag:
        bag_size = _CORNERS * summed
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
    corners = [_dot_with_rows(grad, table, rows) for rows in samples.rows]
    top_left, top_right, bottom_left, bottom_right = corners
    down, right = samples.rests

    across_top = top_right - top_left
    across_bottom = bottom_right - bottom_left
    top = top_left + right * across_top
    along_y = bottom_left + right * across_bottom - top
    along_x = across_top + down * (across_bottom - across_top)
    value = top + down * along_y
    if samples.valueless is not None:
        value = value.masked_fill(samples.valueless, 0)

    scale = 1 if samples.scale is None else samples.scale
    return Slopes(y=along_y * scale, x=along_x * scale, scale=value)


def _dot_with_rows(grad: Tensor, table: Tensor, rows: Tensor) -> Tensor:
    """For each sample, the sum over D of its gradient times its row of the table."""
    products = table.index_select(0, rows.flatten())
    products.view(*rows.shape, -1).mul_(grad)
    # The sum is of a matrix, because above rank 4 MPS has summed the wrong axis.
    return products.sum(dim=1).view(rows.shape)
