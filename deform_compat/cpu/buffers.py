"""Memory for the kernel, and the runs of images that keep it small."""

from __future__ import annotations

import ctypes
import mmap
import sys
from typing import Optional

import torch
from torch import Tensor

from deform_compat.core.private import empty
from deform_compat.operators.backend import new_gradients
from deform_compat.operators.base import Call, Gradients, Wanted

# A run is a slice of the batch. The whole batch is None, since a small call would feel the slicing.
Run = Optional[slice]
WHOLE_BATCH: Run = None

_HUGE_PAGE = 2 << 20
_FRESH_BYTES = 32 << 20  # From this size on, Linux's allocator never reuses memory.


def runs_of(batch: int, run_images: int) -> list[Run]:
    if run_images >= batch:
        return [WHOLE_BATCH]
    return [slice(first, min(first + run_images, batch)) for first in range(0, batch, run_images)]


def images_in(run: Run, batch: int) -> int:
    return batch if run is None else int(run.stop - run.start)


def in_run(tensor: Tensor | None, run: Run) -> Tensor | None:
    return tensor if tensor is None or run is None else tensor[run]


def scratch(size: int) -> Tensor | None:
    """So many bytes, or None if the kernel has asked for none."""
    if size == 0:
        return None
    return with_huge_pages(empty(size, dtype=torch.uint8, device="cpu"))


def gradient_buffers(call: Call, wanted: Wanted) -> Gradients:
    return {name: with_huge_pages(buffer) for name, buffer in new_gradients(call, wanted).items()}


def with_huge_pages(tensor: Tensor) -> Tensor:
    """Faulting a new buffer in by small pages can take longer than computing its values."""
    if sys.platform == "linux" and tensor.nbytes >= _FRESH_BYTES:
        before_first_page = -tensor.data_ptr() % _HUGE_PAGE
        pages = (tensor.nbytes - before_first_page) // _HUGE_PAGE
        start = ctypes.c_void_p(tensor.data_ptr() + before_first_page)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(pages * _HUGE_PAGE), mmap.MADV_HUGEPAGE)
    return tensor
