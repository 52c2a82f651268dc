"""Loads the build of the kernel that suits this processor, and calls into kernel/kernel.cpp."""

from __future__ import annotations

import ctypes
import functools
import platform
import sys
from pathlib import Path

import torch

from deform_compat.checking.probe import probe_samples
from deform_compat.core.dtypes import dtype_name
from deform_compat.cpu import builds
from deform_compat.cpu.jobs import JOB_BYTES, Job
from deform_compat.cpu.threads import pool_entry
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import CallT

OUT_OF_MEMORY = "deform_compat: the CPU kernel ran out of memory"
_FOLDER = Path(__file__).parent
# For each of torch's CPU capabilities, these are the builds that can run, best first.
_BUILDS = {"AVX512": ("avx512", "avx2", "baseline"), "AVX2": ("avx2", "baseline")}
# The project's tests have run the kernel on these. Elsewhere it proves itself on first use.
_TESTED_PLATFORMS = (("linux", "x86_64"), ("linux", "aarch64"), ("win32", "AMD64"))
_IS_TESTED = (sys.platform, platform.machine()) in _TESTED_PLATFORMS

# A stage gives one of these, as in kernel/threads.h, or else the item to go on from.
_STAGE_IS_DONE = 0
_STAGE_LACKS_MEMORY = -1


class Library:
    """One build of the kernel. Its functions release the GIL."""

    def __init__(self, path: Path) -> None:
        self._code = ctypes.CDLL(str(path))
        if self._is_from_other_source():
            raise OSError(f"{path.name} was built from another version of the source")
        self.vector_bytes: int = self._code.vector_bytes()
        self.short_forward = self._code.short_forward
        self.short_forward.argtypes = [ctypes.c_void_p] * 8

    def _is_from_other_source(self) -> bool:
        has_source = bool(builds.source_files())  # A frozen application has no C++ files.
        if has_source and self.ask("source_digest") != builds.source_digest():
            return True
        return bool(self._code.job_bytes() != JOB_BYTES)

    def run(self, stage: str, job: Job, dtype: torch.dtype) -> None:
        """Runs all items of a stage, on the job's threads. ``dtype`` is that of the arithmetic."""
        function = getattr(self._code, f"{stage}_{dtype_name(dtype)}")
        function.restype = ctypes.c_int64
        job.pool_entry = pool_entry()
        job.first_item = 0
        # A long stage comes back now and then, so that Python can see Ctrl-C.
        while (result := function(ctypes.byref(job))) != _STAGE_IS_DONE:
            if result == _STAGE_LACKS_MEMORY:
                raise MemoryError(OUT_OF_MEMORY)
            job.first_item = result

    def ask(self, name: str, job: Job | None = None, dtype: torch.dtype | None = None) -> int:
        """Calls a quick function that gives a number, such as a buffer's size."""
        function = getattr(self._code, name if dtype is None else f"{name}_{dtype_name(dtype)}")
        function.restype = ctypes.c_int64
        return int(function(None if job is None else ctypes.byref(job)))

    def tell(self, name: str, job: Job, dtype: torch.dtype) -> None:
        """Calls a quick function that gives nothing."""
        function = getattr(self._code, f"{name}_{dtype_name(dtype)}")
        function.restype = None
        function(ctypes.byref(job))


def usable_builds() -> dict[str, Path]:
    """The best comes first. torch's answer respects the ATEN_CPU_CAPABILITY variable."""
    names = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ("baseline",))
    paths = {name: _FOLDER / builds.file_name(name) for name in names}
    return {name: path for name, path in paths.items() if path.exists()}


@functools.cache
def _load() -> Library | str:
    """The best build that loads, or else the reason why there is none."""
    failures = []
    for path in usable_builds().values():
        try:
            return Library(path)
        except (OSError, AttributeError) as error:  # The second means that a function is missing.
            failures.append(str(error))
    if failures:
        return f"its kernel does not load ({'; '.join(failures)}); reinstall deform_compat"
    return (
        "its kernel was not built when deform_compat was installed; "
        "reinstall with `pip install -v` to see the compiler's errors"
    )


def library() -> Library:
    """For a back end that has accepted a call, which shows that the kernel loads."""
    loaded = _load()
    assert isinstance(loaded, Library)
    return loaded


def common_reasons(backend: Backend[CallT], call: CallT) -> list[str]:
    """The reasons to decline that hold for every operator, apart from its size."""
    if call.input.device.type != "cpu":
        return [f"it needs CPU tensors, got {call.input.device.type}"]
    loaded = _load()
    if isinstance(loaded, str):
        return [loaded]
    if _IS_TESTED:
        return []
    # The default layer runs on one thread. The typical one has enough work to be shared.
    return probe_samples(backend, call._replace(training=True), ({}, call.operator.typical))


def too_large(pixels: int, channels: int, taps: int) -> list[str]:
    """The reason to decline a call past the kernel's limits.

    It has 32 bits for an image's pixels and for a pixel's bytes, and a tile holds all taps at once.
    """
    if pixels >= 2**30:
        return ["one image has about 2**30 pixels or more"]
    if channels >= 2**28:
        return [f"it takes fewer than 2**28 channels, got {channels}"]
    if taps > 2**16:
        return [f"it takes at most 65536 taps, got {taps}"]
    return []
