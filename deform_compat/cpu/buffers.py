"""The kernel reads and writes contiguous float32 or float64. Half types pass through copies."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from deform_compat.core.dtypes import working_dtype


def image_runs(batch: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, batch)) for first in range(0, batch, step))


def readable(tensor: Tensor | None, images: slice | None = None) -> Tensor | None:
    if tensor is None:
        return None
    part = tensor if images is None else tensor[images]
    return part.to(working_dtype(tensor.dtype)).contiguous()


class Results:
    """Where the kernel writes one run of images. Threads that share values get a copy each."""

    def __init__(self, images: slice) -> None:
        self._images = images
        self._pending: list[tuple[Tensor, Tensor]] = []

    def writable(self, result: Tensor | None, copies: int = 1) -> Tensor | None:
        if result is None:
            return None
        target, dtype = result[self._images], working_dtype(result.dtype)
        if copies == 1 and target.dtype == dtype:
            return target
        buffer = target.new_empty((copies, *target.shape), dtype=dtype)
        self._pending.append((target, buffer))
        return buffer

    def collect(self) -> None:
        for target, (first, *others) in self._pending:
            for other in others[:-1]:
                first.add_(other)
            if others:
                torch.add(first, others[-1], out=target)
            else:
                target.copy_(first)
