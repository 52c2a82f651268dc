"""Lends torch's own thread pool to the kernel."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path

import torch

from deform_compat.core.torch_dispatcher import LIBRARY_FILE

_FORKED_WITHOUT_EXEC = 0x40  # among Linux's process flags
_WORK_PER_THREAD = 1 << 17  # multiplications; less is done before a thread has woken


def thread_count(work: int) -> int:
    return torch.get_num_threads() if work >= 2 * _WORK_PER_THREAD else 1


def pool_entry() -> int | None:
    """The address of OpenMP's ``GOMP_parallel``, or None to have the kernel start threads.

    A fork copies the pool's state without its threads, so a child that used it would hang.
    """
    return _pool_entry_in(os.getpid())


@functools.cache
def _pool_entry_in(process: int) -> int | None:
    try:
        flags = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[6])
        if process != _FIRST_PROCESS or flags & _FORKED_WITHOUT_EXEC:
            return None
        # A lookup in torch's library searches its dependencies, and so finds the runtime it uses.
        entry = ctypes.CDLL(LIBRARY_FILE).GOMP_parallel
    except (OSError, AttributeError, ValueError, IndexError):
        return None
    return ctypes.cast(entry, ctypes.c_void_p).value


_FIRST_PROCESS = os.getpid()
