"""Memory for the kernel, and the runs of images that bound it."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from deform_compat.operators.backend import new_like

_HUGE_PAGE = 2 << 20
_FRESH_BYTES = 32 << 20  # from this size on, Linux's allocator never reuses memory


def image_runs(batch: int, step: int) -> Iterator[slice | None]:
    """None stands for the whole batch, since slicing is felt in a small call."""
    if step >= batch:
        return iter([None])
    return (slice(first, min(first + step, batch)) for first in range(0, batch, step))


def part_of(tensor: Tensor | None, images: slice | None) -> Tensor | None:
    return tensor if tensor is None or images is None else tensor[images]


def scratch(size: int) -> Tensor | None:
    """So many bytes. The kernel says how many it needs."""
    return with_huge_pages(torch.empty(size, dtype=torch.uint8, device="cpu")) if size else None


def gradient_buffers(
    tensors: Sequence[Tensor | None], wanted: Sequence[bool]
) -> list[Tensor | None]:
    return [None if t is None else with_huge_pages(t) for t in map(new_like, tensors, wanted)]


def with_huge_pages(tensor: Tensor) -> Tensor:
    """Faulting a new buffer in by small pages can take longer than computing it."""
    if sys.platform == "linux" and tensor.nbytes >= _FRESH_BYTES:
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        span = (
            ctypes.c_void_p(tensor.data_ptr() + skipped),
            ctypes.c_size_t((tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE),
        )
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)
    return tensor


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)
