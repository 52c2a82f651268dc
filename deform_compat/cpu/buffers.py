"""Memory for the kernel, and the runs of images that bound it."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from deform_compat.operators.backend import new_gradients
from deform_compat.operators.base import Call, Gradients, Wanted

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


def gradient_buffers(call: Call, wanted: Wanted) -> Gradients:
    return {name: with_huge_pages(buffer) for name, buffer in new_gradients(call, wanted).items()}


def with_huge_pages(tensor: Tensor) -> Tensor:
    """Faulting a new buffer in by small pages can take longer than computing it."""
    if sys.platform == "linux" and tensor.nbytes >= _FRESH_BYTES:
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        length = ctypes.c_size_t((tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor
