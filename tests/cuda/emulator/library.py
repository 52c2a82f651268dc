"""Builds and loads the emulator's libcuda.so.1, and declares what passes to and from it."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

import torch

from deform_compat.cuda.requirements import is_interpreted, triton_problem
from tests.support.native import built_library, compiler_problem

_SOURCE = Path(__file__).with_name("libcuda") / "driver.cpp"
_FLAGS = (
    *("-mavx2", "-mfma", "-mf16c"),
    "-ffp-contract=off",  # Only the kernel's own `fma` may fuse a product with a sum.
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    "-Wl,-soname,libcuda.so.1",
)


def _counters(*names):
    return [(name, ctypes.c_uint64) for name in names]


class Traffic(ctypes.Structure):
    """What a launch did to one tensor. machine/costs.h explains the fields."""

    _fields_ = _counters("loaded_sectors", "stored_sectors", "atomic_sectors", "atomics")


class SharedCosts(ctypes.Structure):
    _fields_ = _counters("passes", "bank_conflicts")


class Tensor(ctypes.Structure):
    _fields_ = (("start", ctypes.c_uint64), ("end", ctypes.c_uint64), ("traffic", Traffic))


class LaunchNotes(ctypes.Structure):
    _fields_ = (
        ("tensors", ctypes.POINTER(Tensor)),
        ("tensor_count", ctypes.c_int32),
        ("seed", ctypes.c_uint32),
        ("counts_costs", ctypes.c_bool),
        ("shared_costs", SharedCosts),
    )


def emulator_problem():
    """Why the emulator cannot run here, or None if it can."""
    if problem := compiler_problem() or triton_problem():
        return problem
    if is_interpreted():
        return "TRITON_INTERPRET is set, so nothing compiles"
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "the emulator needs a processor with AVX2"
    if _has_real_driver():
        return "torch has loaded NVIDIA's driver, which the emulator cannot replace"
    return None


def _has_real_driver():
    """Importing torch loads it if it is installed, even with no GPU visible."""
    try:
        loaded = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return not hasattr(loaded, "emulator_use_device")


@functools.cache
def libcuda():
    """Loads it for good. That must come before anything in the process looks for a real GPU."""
    path = built_library(_SOURCE, "libcuda.so.1", *_FLAGS)
    with contextlib.suppress(FileExistsError):
        path.with_name("libcuda.so").symlink_to(path.name)  # Triton 3.5 links by this name.
    os.environ["TRITON_LIBCUDA_PATH"] = str(path.parent)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def load_if_possible():
    if emulator_problem() is None:
        libcuda()
