"""The helpers that torchvision once had for empty batches, which DETR's copies still import."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class NewEmptyTensorOp(torch.autograd.Function):
    """A tensor of another shape, which keeps its place in the graph.

    It is meant for shapes with no elements. For any other, zeros stand in for unset memory.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, new_shape: Sequence[int]) -> Tensor:
        ctx.shape = x.shape
        return x.new_zeros(new_shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return new_empty_tensor(grad, ctx.shape), None


def new_empty_tensor(x: Tensor, shape: Sequence[int]) -> Tensor:
    result: Tensor = NewEmptyTensorOp.apply(x, shape)
    return result


def output_size(
    dim: int,
    input: Tensor,
    size: int | Sequence[int] | None,
    scale_factor: float | Sequence[float] | None,
) -> int | Sequence[int]:
    """The sizes that ``interpolate`` gives to the ``dim`` axes after the channels."""
    if size is not None and scale_factor is None:
        return size
    if size is not None or scale_factor is None:
        raise ValueError("give either size or scale_factor, and not both")
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * dim
    if len(factors) != dim:
        raise ValueError(f"expected {dim} scale factors, got {len(factors)}")
    return [math.floor(input.size(2 + axis) * factor) for axis, factor in enumerate(factors)]
