"""Loads the build of the kernel that suits this processor."""

from __future__ import annotations

import ctypes
import functools
import importlib
import platform
import sys
from pathlib import Path

import torch

from deform_compat.checking.probe import probe_samples
from deform_compat.core.dtypes import dtype_name
from deform_compat.cpu import builds
from deform_compat.cpu.jobs import JOB_BYTES, Job
from deform_compat.cpu.threads import pool_entry
from deform_compat.operators.base import Call

OUT_OF_MEMORY = "deform_compat: the CPU kernel ran out of memory"
_FOLDER = Path(__file__).parent
# For each of torch's CPU capabilities, the builds that can run, best first.
_BUILDS = {"AVX512": ("avx512", "avx2", "baseline"), "AVX2": ("avx2", "baseline")}
# The project's tests have run the kernel on these. Elsewhere it proves itself on first use.
_TESTED_PLATFORMS = (("linux", "x86_64"), ("linux", "aarch64"), ("win32", "AMD64"))
_IS_TESTED = (sys.platform, platform.machine()) in _TESTED_PLATFORMS


class Library:
    def __init__(self, path: Path) -> None:
        self._code = ctypes.CDLL(str(path))  # its calls release the GIL
        self._code.source_digest.restype = ctypes.c_int64
        # A frozen application has no C++ files to compare with.
        is_stale = builds.source_files() and self._code.source_digest() != builds.source_digest()
        if is_stale or self._code.job_bytes() != JOB_BYTES:
            raise OSError(f"{path.name} was built from another version of the source")
        self.vector_bytes: int = self._code.vector_bytes()
        self.short_forward = self._code.short_forward
        self.short_forward.argtypes = [ctypes.c_void_p] * 8

    def run(self, step: str, job: Job, dtype: torch.dtype) -> None:
        function = getattr(self._code, f"{step}_{dtype_name(dtype)}")
        function.restype = ctypes.c_int64
        job.run_on_pool, job.first_item = pool_entry(), 0
        while item := function(ctypes.byref(job)):  # a long step pauses, so that Ctrl-C gets in
            if item < 0:
                raise MemoryError(OUT_OF_MEMORY)
            job.first_item = item

    def ask(self, name: str, job: Job | None = None, dtype: torch.dtype | None = None) -> int:
        """Calls a function that gives a number at once, such as a buffer's size."""
        function = getattr(self._code, f"{name}_{dtype_name(dtype)}" if dtype else name)
        function.restype = ctypes.c_int64
        return int(function(job and ctypes.byref(job)))


def usable_builds() -> dict[str, Path]:
    """Best first. torch's answer respects the ATEN_CPU_CAPABILITY variable."""
    names = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ("baseline",))
    return {name: path for name in names if (path := _FOLDER / builds.file_name(name)).exists()}


@functools.cache
def _load() -> Library | str:
    failures = []
    for path in usable_builds().values():
        try:
            return Library(path)
        except (OSError, AttributeError) as error:
            failures.append(str(error))
    if failures:
        return f"its kernel does not load ({'; '.join(failures)}); reinstall deform_compat"
    return (
        "its kernel was not built when deform_compat was installed; "
        "reinstall with `pip install -v` to see the compiler's errors"
    )


def library() -> Library:
    loaded = _load()
    assert isinstance(loaded, Library)
    return loaded


def reasons(call: Call) -> list[str]:
    """Those that hold for every operator. Each back end adds its own limits of size."""
    if call.input.device.type != "cpu":
        return [f"it needs CPU tensors, got {call.input.device.type}"]
    loaded = _load()
    if isinstance(loaded, str):
        return [loaded]
    return [] if _IS_TESTED else _probe(call)


def too_large(pixels: int, channels: int, taps: int) -> list[str]:
    """It has 32 bits for an image's pixels and a pixel's bytes, and holds a tile's taps at once."""
    if pixels >= 2**30:
        return ["one image has about 2**30 pixels or more"]
    if channels >= 2**28:
        return [f"it takes fewer than 2**28 channels, got {channels}"]
    return [f"it takes at most 65536 taps, got {taps}"] if taps > 2**16 else []


def _probe(call: Call) -> list[str]:
    """The typical call has enough work to be shared among threads."""
    backend = importlib.import_module(f"deform_compat.cpu.{call.operator.folder}").BACKEND
    return probe_samples(backend, call._replace(training=True), ({}, call.operator.typical))
