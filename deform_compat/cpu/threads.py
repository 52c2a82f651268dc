"""Lends torch's own thread pool to the kernel."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path

import torch

_FORKED_WITHOUT_EXEC = 0x40  # among Linux's process flags
_WORK_PER_THREAD = 1 << 17  # multiplications; less is done before a thread has woken


def thread_count(work: int) -> int:
    return torch.get_num_threads() if work >= 2 * _WORK_PER_THREAD else 1


def pool_entry() -> int | None:
    """The address of the OpenMP function that kernel/system.h calls, or None to start threads.

    A fork copies the pool's state without its threads, so a child that used it would hang.
    """
    return _pool_entry_in(os.getpid())


@functools.cache
def _pool_entry_in(process: int) -> int | None:
    if process != _FIRST_PROCESS or not torch.backends.openmp.is_available():
        return None
    try:
        if sys.platform == "linux" and _was_forked(process):  # LLVM's runtime restarts by itself
            return None
        entry = _runtime()["GOMP_parallel" if sys.platform == "linux" else "__kmpc_fork_call"]
    except (OSError, AttributeError, ValueError, IndexError):
        return None
    return ctypes.cast(entry, ctypes.c_void_p).value


def _was_forked(process: int) -> bool:
    flags = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & _FORKED_WITHOUT_EXEC)


def _runtime() -> ctypes.CDLL:
    """The one that torch has loaded. A second OpenMP runtime would abort the process."""
    if sys.platform == "win32":
        find_loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        find_loaded.restype = ctypes.c_void_p
        if not (handle := find_loaded("libiomp5md.dll")):
            raise OSError("torch uses another runtime")
        return ctypes.CDLL("libiomp5md.dll", handle=handle)
    # As the dynamic linker does for torch: first what is global, where a preloaded runtime is.
    if sys.platform == "linux" and hasattr(everything := ctypes.CDLL(None), "GOMP_parallel"):
        return everything
    # A lookup in a library searches its dependencies too.
    ending = "dylib" if sys.platform == "darwin" else "so"
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / f"libtorch_cpu.{ending}"))


_FIRST_PROCESS = os.getpid()
