"""Puts tensors and sizes in the form that the kernels expect, and starts them."""

import functools
import math
import sys
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.arguments import Sizes
from deform_compat.core.cutting import ceil_div
from deform_compat.cuda.requirements import is_interpreted
from deform_compat.cuda.tiling import Tiling
from deform_compat.operators.base import Tensors
from deform_compat.operators.window import WindowCall

# Pixels are counted in 32 bits, less the one that packing takes. Elements are counted in 64.
PIXEL_LIMIT = 2**30 - 2
_VECTOR_BYTES = 16
# More stages would send the gathers around the L1 cache, which taps share. Triton 3.9 warns if
# fusion is left to its default.
_OPTIONS = {"num_stages": 1, "enable_fp_fusion": True}

compiled: dict[tuple[Any, ...], Any] = {}


@functools.cache
def kernel(module: str, name: str) -> Any:
    """Triton loads only now."""
    return getattr(import_module(f"deform_compat.cuda.kernels.{module}"), f"{module}_{name}")


def start(kernel: Any, grid: Sizes, tensors: Tensors, numbers: Any, *constants: Any) -> None:
    """On the first tensor's device and its current stream. The last constant is the tiling.

    Triton would take longer to find the compiled kernel than many layers take to run, so we
    remember its choice where we know all that it depends on. For NVIDIA that is in this key, since
    sizes are packed and tensors are aligned. For AMD it also depends on the size of each tensor's
    storage, and a kernel for small ones reads zeros past 2 GiB. So elsewhere Triton always chooses.
    """
    (first, *_), arguments = tensors, (*tensors, *numbers, *constants)
    if is_interpreted():
        kernel[grid](*arguments)
        return
    device = first.get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return start(kernel, grid, tensors, numbers, *constants)
    dtypes = [getattr(tensor, "dtype", None) for tensor in tensors]
    key = (id(kernel), device, constants, _debugging_modes(), *dtypes)
    if (found := compiled.get(key)) is None:
        options = {"num_warps": constants[-1].warps, **_OPTIONS}
        found = kernel.warmup(*arguments, grid=grid, **options)
        if found.metadata.target.backend == "cuda":
            compiled[key] = found
    found[(*grid, 1)](*arguments)


def _debugging_modes() -> tuple[bool, str]:
    """Triton has other kernels for these, which a program or a profiler may change as it runs."""
    knobs = sys.modules["triton.knobs"]
    return knobs.runtime.debug, getattr(knobs.compilation, "instrumentation_mode", "")  # from 3.6


def output_pixels(call: WindowCall) -> int:
    return call.input.shape[0] * call.output_size[0] * call.output_size[1]


def pixel_tiles(call: WindowCall, tiling: Tiling) -> int:
    return ceil_div(output_pixels(call), tiling.tile_pixels)


def packed_sizes(call: WindowCall, parts: tuple[int, int] = (1, 1)) -> tuple[int, ...]:
    _, stride, padding, dilation = call.window
    image = (math.prod(call.image_size), *call.image_size, 0)
    grid = (*call.output_size, *stride, *padding, *dilation)
    return packed(output_pixels(call), *image, *grid, *parts)


def packed(*sizes: int) -> tuple[int, ...]:
    """The fields of the kernels' ``Sizes``, each as 2n + 3.

    Triton compiles anew when an integer becomes 1 or a multiple of 16, and ``do_not_specialize``
    does not reach into a tuple. Packed, a size of zero or more is never either.
    """
    return tuple([2 * size + 3 for size in sizes])


def vector_loadable(tensor: Tensor) -> Tensor:
    """Contiguous and aligned, with a copy only if it is not."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % _VECTOR_BYTES else tensor


def readable(image: Tensor, *others: Any) -> Tensors:
    return vector_loadable(image), *[t if t is None else t.contiguous() for t in others]


def channels_last(tensor: Tensor) -> Tensor:
    return vector_loadable(tensor.permute(0, 2, 3, 1))
