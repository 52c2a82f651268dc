"""Connects Triton, and the triton back ends, to the emulator."""

import ctypes
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch

from deform_compat.cuda import backend, conv, launch, requirements
from deform_compat.operators.backend import Rounding
from tests.cuda.emulator import library


class FinishedLaunch(NamedTuple):
    """The counts are zero unless the GPU ``counts_costs``."""

    kernel: str
    traffic: dict[str, library.Traffic]  # By argument, such as "image" or "sum_buffers[3]".
    shared: library.SharedCosts


@dataclass
class EmulatedGpu:
    """A test may change the settings at any time."""

    architecture: int
    seed: int = 0  # Blocks and warps run in an order that it decides.
    allows_tf32: bool = False
    counts_costs: bool = False
    launches: list[FinishedLaunch] = field(default_factory=list)

    @property
    def capability(self):
        return divmod(self.architecture, 10)

    @property
    def launched(self):
        """The names of the operators' own kernels, without the copies around them."""
        names = [finished.kernel for finished in self.launches]
        return [name for name in names if not name.startswith("copy_")]

    @contextmanager
    def expecting(self, kernel, tensors):
        """Around one launch. The kernel may touch only these tensors, which are given by name."""
        assert all(tensor.is_contiguous() for tensor in tensors.values())
        extents = (library.Tensor * len(tensors))()
        for extent, tensor in zip(extents, tensors.values()):
            extent.start = tensor.data_ptr()
            extent.end = tensor.data_ptr() + tensor.nbytes
        notes = library.LaunchNotes(extents, len(extents), self.seed, self.counts_costs)
        library.libcuda().emulator_expect_launch(ctypes.byref(notes))
        try:
            yield
        finally:
            library.libcuda().emulator_expect_launch(None)
        traffic = {name: extent.traffic for name, extent in zip(tensors, extents)}
        self.launches.append(FinishedLaunch(kernel, traffic, notes.shared_costs))


@contextmanager
def emulating(name):
    """Gives an ``EmulatedGpu`` such as "sm_90". Within the block, Triton launches on it."""
    import triton

    gpu = EmulatedGpu(architecture=int(name.removeprefix("sm_")))
    library.libcuda().emulator_use_device(gpu.architecture)

    def rounding(backend, call):
        return Rounding(products=gpu.allows_tf32)

    with (
        mock.patch.object(triton.runtime.driver, "_active", _triton_driver(gpu)),
        mock.patch.object(launch, "compiled", {}),
        # These three stand in for what the back ends would learn from a CUDA tensor.
        mock.patch.object(requirements, "capability", return_value=gpu.capability),
        mock.patch.object(backend, "unmet_requirements", _unmet_on_a_gpu),
        mock.patch.object(conv.TritonConv, "rounding", rounding),
    ):
        yield gpu


def _triton_driver(gpu):
    """Triton's own driver for NVIDIA, except for its three questions to ``torch.cuda``."""
    from triton.backends.nvidia.driver import CudaDriver, CudaLauncher

    class WatchedLauncher(CudaLauncher):
        def __init__(self, source, metadata):
            super().__init__(source, metadata)
            self._kernel = metadata.name
            self._parameters = source.fn.arg_names

        def __call__(self, *arguments):
            # The kernel's arguments come last. A launcher outlives the test that made it.
            named = zip(self._parameters, arguments[-len(self._parameters) :])
            with _current_gpu().expecting(self._kernel, dict(_tensors_among(named))):
                super().__call__(*arguments)

    driver = CudaDriver()
    driver.emulated_gpu = gpu
    driver.launcher_cls = WatchedLauncher
    # Triton keeps kernels by device, so each architecture is a device of its own.
    driver.get_current_device = lambda: gpu.architecture
    driver.get_device_capability = lambda device: gpu.capability
    driver.get_current_stream = lambda device: 0
    return driver


def _current_gpu():
    import triton

    return triton.runtime.driver.active.emulated_gpu


def _tensors_among(named_arguments):
    for name, argument in named_arguments:
        if isinstance(argument, torch.Tensor):
            yield name, argument
        elif isinstance(argument, tuple):
            yield from _tensors_among((f"{name}[{n}]", item) for n, item in enumerate(argument))


def _unmet_on_a_gpu(device, dtype):
    """The real requirements, asked of a CUDA device."""
    requirements._gpu_problem.cache_clear()  # It may remember another architecture's answer.
    with mock.patch.object(torch.cuda, "is_available", return_value=True):
        return requirements.unmet_requirements(torch.device("cuda"), dtype)
