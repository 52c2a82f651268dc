"""Reads located samples from the table, and takes gradients back through them.

A gradient of their values may have any shape that broadcasts to theirs plus [D].
"""

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.device import device_of
from deform_compat.operators.gather import Located


def values(table: Tensor, samples: Located, summed: int = 1) -> Tensor:
    """As [sums, D], where each sum has so many adjacent samples."""
    weights = samples.weights(samples.scale)
    if device_of(table).has_embedding_bag:
        rows, bag = (torch.stack(t, -1).reshape(-1, 4 * summed) for t in (samples.rows, weights))
        return functional.embedding_bag(rows, table, per_sample_weights=bag, mode="sum")
    total, *rest = (
        table.index_select(0, rows.flatten()).mul_(weight.reshape(-1, 1))
        for rows, weight in zip(samples.rows, weights)
    )
    for part in rest:
        total += part
    return total if summed == 1 else total.unflatten(0, (-1, summed)).sum(dim=1)


def add_table_gradient(grad_table: Tensor, samples: Located, grad: Tensor) -> None:
    for rows, weight in zip(samples.rows, samples.weights(samples.scale)):
        shares = grad * weight.contiguous().unsqueeze(-1)
        grad_table.index_add_(0, rows.flatten().long(), shares.flatten(0, -2))
        del shares  # or two such buffers would be alive at once


def slopes(table: Tensor, samples: Located, grad: Tensor) -> list[Tensor]:
    """The gradients along y and x, in pixels, and of the scale."""

    def dot(rows: Tensor) -> Tensor:
        corner = table.index_select(0, rows.flatten())
        corner.view(*rows.shape, -1).mul_(grad)
        return corner.sum(dim=1).view(rows.shape)  # above rank 4, MPS has summed the wrong axis

    top_left, top_right, bottom_left, bottom_right = map(dot, samples.rows)
    (down, right), scale = samples.rests, 1 if samples.scale is None else samples.scale
    across_top, across_bottom = top_right - top_left, bottom_right - bottom_left
    top = top_left + right * across_top
    along_y = bottom_left + right * across_bottom - top
    along_x, value = across_top + down * (across_bottom - across_top), top + down * along_y
    if samples.valueless is not None:
        value = value.masked_fill(samples.valueless, 0)
    return [along_y * scale, along_x * scale, value]
