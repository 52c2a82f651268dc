# mypy: allow-untyped-decorators
"""Copies images between [N, C, H, W], here called planes, and [N, H, W, C].

Both sides are read or written in whole lines of memory. torch's copy does that for only one side.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deform_compat.cuda.kernels.rows import unpack

# A slice of the batch is aligned at some image sizes and not at others.
_kernel = triton.jit(do_not_specialize_on_alignment=["planes"])


@triton.jit
def _program_tile(packed_sizes: tl.tuple, tiling: tl.constexpr) -> tl.tuple:
    """Gives a tile's indices in the planes and in the other layout, and which of them exist.

    Each is [pixels, channels]. A tile lies within one image, so that Triton can see which indices
    are neighbours, and gives those to neighbouring threads.
    """
    area = unpack(packed_sizes[0])
    image_tiles = tl.cdiv(area, tiling.tile_pixels)
    block = tl.program_id(0) % tiling.blocks
    tile = tl.program_id(0) // tiling.blocks % image_tiles
    batch_index = tl.program_id(0) // tiling.blocks // image_tiles
    pixel = (tile * tiling.tile_pixels + tl.arange(0, tiling.tile_pixels))[:, None]
    channel = (block * tiling.run_channels + tl.arange(0, tiling.run_channels))[None, :]

    image_start = batch_index.to(tl.int64) * area * tiling.channels
    in_planes = image_start + channel.to(tl.int64) * area + pixel
    in_channels_last = image_start + pixel.to(tl.int64) * tiling.channels + channel
    exists = (pixel < area) & (channel < tiling.channels)
    return in_planes, in_channels_last, exists


@_kernel
def copy_from_planes(
    planes: tl.tensor, channels_last: tl.tensor, packed_sizes: tl.tuple, tiling: tl.constexpr
) -> None:
    in_planes, in_channels_last, exists = _program_tile(packed_sizes, tiling)
    tl.store(channels_last + in_channels_last, tl.load(planes + in_planes, exists), exists)


@_kernel
def copy_to_planes(
    planes: tl.tensor, channels_last: tl.tensor, packed_sizes: tl.tuple, tiling: tl.constexpr
) -> None:
    in_planes, in_channels_last, exists = _program_tile(packed_sizes, tiling)
    values = tl.load(channels_last + in_channels_last, exists)
    tl.store(planes + in_planes, values.to(planes.dtype.element_ty), exists)
