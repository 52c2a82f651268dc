"""Starts a kernel."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple, Union

import torch
from torch import Tensor

from deform_compat.cuda.requirements import is_interpreted
from deform_compat.cuda.tiling import Tiling

if TYPE_CHECKING:
    from triton import JITFunction
    from triton.compiler import CompiledKernel

Numbers = tuple[float, ...]  # One of the records of cuda/arguments.py, as a plain tuple.
Operand = Union[Tensor, None, tuple[Tensor, ...], Numbers]

# The kernels that Triton has chosen, by all that its choice depends on.
compiled: dict[Hashable, CompiledKernel] = {}


class Launch(NamedTuple):
    """The part of a launch that follows from a call's shapes, and so can be remembered."""

    kernel: JITFunction
    grid: tuple[int, int]
    numbers: tuple[Numbers, ...]  # They may change without a new compilation.
    constants: tuple[Hashable, ...]  # Each new value needs a new compilation, as a tiling does.
    tiling: Tiling

    def arguments(self, *operands: Operand) -> tuple[object, ...]:
        """Every kernel takes its arguments in this order."""
        return (*operands, *self.numbers, *self.constants, self.tiling)

    def compiler_options(self) -> dict[str, int]:
        return {
            "num_warps": self.tiling.warps,
            # More stages would send the gathers around the L1 cache, which taps share.
            "num_stages": 1,
            # Triton 3.9 warns if fusion is left to its default.
            "enable_fp_fusion": True,
        }


def start(launch: Launch, first: Tensor, *others: Operand) -> None:
    """Starts the kernel on the first tensor's device and its current stream."""
    if is_interpreted():
        launch.kernel[launch.grid](*launch.arguments(first, *others))
        return
    device = first.get_device()  # It is -1 for the CPU tensors that tests compile for.
    if device < 0 or device == torch.cuda.current_device():
        _start_compiled(launch, device, (first, *others))
    else:
        with torch.cuda.device(device):
            _start_compiled(launch, device, (first, *others))


def _start_compiled(launch: Launch, device: int, operands: tuple[Operand, ...]) -> None:
    """Triton would take longer to find the compiled kernel than many layers take to run.

    So we remember its choice where we know all that the choice depends on. For NVIDIA that is in
    the key below, since sizes are packed and tensors are aligned. For AMD it also depends on the
    size of each tensor's storage, and a kernel for small ones reads zeros past 2 GiB. So on any
    other target than NVIDIA's, Triton always chooses.
    """
    arguments = launch.arguments(*operands)
    # A tuple of sums needs no entry: its dtypes follow from the other tensors and the tiling.
    dtypes = [operand.dtype if isinstance(operand, Tensor) else None for operand in operands]
    kernel_id = id(launch.kernel)  # Triton's own hash of a kernel is a slower method in Python.
    key = (kernel_id, device, launch.constants, launch.tiling, _debugging_modes(), *dtypes)
    chosen = compiled.get(key)
    if chosen is None:
        chosen = launch.kernel.warmup(*arguments, grid=launch.grid, **launch.compiler_options())
        if chosen.metadata.target.backend == "cuda":
            compiled[key] = chosen
    grid_of_three_axes = (*launch.grid, 1)
    chosen[grid_of_three_axes](*arguments)


def _debugging_modes() -> Hashable:
    """Triton has other kernels for these modes, which a program or a profiler may switch."""
    knobs = sys.modules["triton.knobs"]  # An import statement would cost more at each launch.
    instrumentation = getattr(knobs.compilation, "instrumentation_mode", "")  # It came in 3.6.
    return knobs.runtime.debug, instrumentation
