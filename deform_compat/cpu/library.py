"""Loads the build of the kernel that suits this processor."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path

import torch

from deform_compat.core.dtypes import dtype_name
from deform_compat.cpu.jobs import JOB_BYTES, Job
from deform_compat.cpu.threads import pool_entry
from deform_compat.operators.window import WindowCall

_FOLDER = Path(__file__).parent
# For each of torch's CPU capabilities, the builds that can run, best first.
_BUILDS = {"AVX512": ("avx512", "avx2", "baseline"), "AVX2": ("avx2", "baseline")}


class Library:
    def __init__(self, path: Path) -> None:
        self._code = ctypes.CDLL(str(path))  # its calls release the GIL
        if self._code.job_bytes() != JOB_BYTES:
            raise OSError(f"{path.name} was built from another version of the source")
        self.vector_bytes: int = self._code.vector_bytes()

    def run(self, step: str, job: Job, dtype: torch.dtype) -> None:
        function = getattr(self._code, f"{step}_{dtype_name(dtype)}")
        function.restype = ctypes.c_int64
        job.run_on_pool, job.first_item = pool_entry(), 0
        while item := function(ctypes.byref(job)):  # a long step pauses, so that Ctrl-C gets in
            if item < 0:
                raise MemoryError("deform_compat: the CPU kernel ran out of memory")
            job.first_item = item


def usable_builds() -> dict[str, Path]:
    """Best first. torch's answer respects the ATEN_CPU_CAPABILITY variable."""
    names = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ("baseline",))
    return {name: path for name in names if (path := _FOLDER / f"_kernel_{name}.so").exists()}


@functools.cache
def _load() -> Library | str:
    for path in usable_builds().values():
        try:
            return Library(path)
        except (OSError, AttributeError) as error:
            return f"its kernel does not load ({error}); reinstall deform_compat"
    return (
        "its kernel was not built when deform_compat was installed; "
        "install a C++ compiler (GCC 9 or later, or Clang) and reinstall"
    )


def library() -> Library:
    loaded = _load()
    assert isinstance(loaded, Library)
    return loaded


def cells_per_image(call: WindowCall) -> int:
    """The image within the border of zeros that kernel/sampling.h describes."""
    return (call.image_size[0] + 3) * (call.image_size[1] + 2)


def reasons(call: WindowCall) -> list[str]:
    if call.input.device.type != "cpu":
        return [f"it needs CPU tensors, got {call.input.device.type}"]
    loaded = _load()
    if isinstance(loaded, str):
        return [loaded]
    if cells_per_image(call) >= 2**31:
        return ["one image has about 2**31 pixels or more"]
    return []
