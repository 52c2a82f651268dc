"""Puts tensors and sizes in the form that the kernels expect, and starts them."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from deform_compat.cuda.tiling import Tiling, ceil_div
from deform_compat.operators.base import Call, Gradients, Wanted, by_name, differentiable
from deform_compat.operators.window import WindowCall

# Pixels are counted in 32 bits, less the one that packing takes. Elements are counted in 64.
PIXEL_LIMIT = 2**30 - 2
_VECTOR_BYTES = 16


def start(kernel: Any, programs: int, tiling: Tiling, *arguments: Any, **constants: Any) -> None:
    """On the device of the first argument, and on that device's current stream."""
    device = next(iter(arguments)).device
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[(programs,)](
            *arguments,
            tiling=tiling,
            **constants,
            num_warps=tiling.warps,
            num_stages=1,  # more would send the gathers around the L1 cache, which taps share
            enable_fp_fusion=True,  # Triton 3.9 warns if this is left to its default
        )


def output_pixels(call: WindowCall) -> int:
    return call.input.shape[0] * call.output_size[0] * call.output_size[1]


def pixel_tiles(call: WindowCall, tiling: Tiling) -> int:
    return ceil_div(output_pixels(call), tiling.tile_pixels)


def packed_sizes(call: WindowCall) -> tuple[int, ...]:
    _, stride, padding, dilation = call.window
    image = (math.prod(call.image_size), *call.image_size)
    return packed(output_pixels(call), *image, *call.output_size, *stride, *padding, *dilation)


def packed(*sizes: int) -> tuple[int, ...]:
    """The fields of the kernels' ``Sizes``, each as 2n + 3.

    Triton compiles anew when an integer becomes 1 or a multiple of 16, and ``do_not_specialize``
    does not reach into a tuple. A packed size is never either.
    """
    return tuple([2 * size + 3 for size in sizes])


def packed_flags(flags: Sequence[bool]) -> tuple[float, ...]:
    """Triton compiles anew for an integer 1, and its interpreter takes no bool in version 3.6."""
    return tuple(map(float, flags))


def vector_loadable(tensor: Tensor) -> Tensor:
    """Contiguous and aligned, with a copy only if it is not."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % _VECTOR_BYTES else tensor


def channels_last(tensor: Tensor) -> Tensor:
    return vector_loadable(tensor.permute(0, 2, 3, 1))


def gradient_buffer(tensor: Tensor, wanted: bool, summed: bool) -> Tensor:
    """Zeros in float32 if programs add to it. If it is not wanted, only its dtype matters."""
    dtype = torch.float32 if summed else tensor.dtype
    if wanted and summed:
        return tensor.new_zeros(tensor.shape, dtype=dtype)
    return tensor.new_empty(tensor.shape if wanted else (1,), dtype=dtype)


def sampling_gradients(
    call: Call, wanted: Wanted, tiling: Tiling
) -> tuple[Gradients, tuple[float, ...]]:
    """Buffers for the gradients of an image, its offsets and its mask, and a flag for each."""
    names, tensors, shared = differentiable(call), by_name(call), not tiling.run_is_offset_group
    sums = zip(names, (True, shared, shared))
    buffers = {
        name: gradient_buffer(tensors[name], name in wanted, summed) for name, summed in sums
    }
    return buffers, packed_flags([name in wanted for name in names])
