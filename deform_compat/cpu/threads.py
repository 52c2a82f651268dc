"""Lends torch's own thread pool to the kernel."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path

import torch

_FIRST_PROCESS = os.getpid()
_WORK_PER_THREAD = 1 << 17  # Fewer multiplications than this are done before a thread has woken.
PARTS_PER_THREAD = 8  # With several parts each, a slow core holds nobody up.

_FLAGS_FIELD = 6  # In /proc/PID/stat, counted from the field after the program's name.
_FORKED_WITHOUT_EXEC = 0x40


def thread_count(multiplications: int) -> int:
    return torch.get_num_threads() if multiplications >= 2 * _WORK_PER_THREAD else 1


def pool_entry() -> int | None:
    """The address of the OpenMP function that kernel/system.h calls, or None to start threads.

    A fork copies the pool's state without its threads, so a child that used the pool would hang.
    """
    return _pool_entry_in(os.getpid())


@functools.cache
def _pool_entry_in(process: int) -> int | None:
    if process != _FIRST_PROCESS or not torch.backends.openmp.is_available():
        return None
    try:
        # The fork may also have come before this module was imported. That matters only on Linux,
        # since the runtime on other systems restarts its pool by itself.
        if sys.platform == "linux" and _was_forked(process):
            return None
        entry = _runtime()["GOMP_parallel" if sys.platform == "linux" else "__kmpc_fork_call"]
    except (OSError, AttributeError, ValueError, IndexError):
        return None
    return ctypes.cast(entry, ctypes.c_void_p).value


def _was_forked(process: int) -> bool:
    status = Path(f"/proc/{process}/stat").read_bytes()
    after_name = status[status.rfind(b")") + 1 :]  # The name may hold spaces and brackets.
    flags = int(after_name.split()[_FLAGS_FIELD])
    return bool(flags & _FORKED_WITHOUT_EXEC)


def _runtime() -> ctypes.CDLL:
    """The OpenMP runtime that torch has loaded. Loading a second one would abort the process."""
    if sys.platform == "win32":
        find_loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        find_loaded.restype = ctypes.c_void_p
        handle = find_loaded("libiomp5md.dll")
        if not handle:
            raise OSError("torch uses another runtime")
        return ctypes.CDLL("libiomp5md.dll", handle=handle)
    if sys.platform == "linux":
        # The dynamic linker gives torch a preloaded runtime first, which is among these symbols.
        global_symbols = ctypes.CDLL(None)
        if hasattr(global_symbols, "GOMP_parallel"):
            return global_symbols
    # A lookup in a library searches its dependencies too.
    suffix = "dylib" if sys.platform == "darwin" else "so"
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / f"libtorch_cpu.{suffix}"))
