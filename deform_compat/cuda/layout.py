"""Puts tensors in the memory layout that the kernels read. H and W may follow a volume's depth."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from deform_compat.core.cutting import ceil_div
from deform_compat.cuda import launch
from deform_compat.cuda.arguments import pack
from deform_compat.cuda.launch import Launch
from deform_compat.cuda.tiling import copy_tiling

_VECTOR_BYTES = 16
_MOST_COPY_PLANS = 4096


def vector_loadable(tensor: Tensor) -> Tensor:
    """The tensor, contiguous and aligned for vector loads. It is copied only if it must be."""
    tensor = tensor.contiguous()
    is_aligned = tensor.data_ptr() % _VECTOR_BYTES == 0
    return tensor if is_aligned else tensor.clone()


def channels_last(tensor: Tensor) -> Tensor:
    """From [N, C, H, W] to a vector-loadable [N, H, W, C]."""
    return vector_loadable(tensor.movedim(1, -1))


def images_channels_last(images: Tensor) -> Tensor:
    """``channels_last`` by a kernel of our own, which is faster for images in planes."""
    batch, channels, *sides = images.shape
    last = torch.channels_last if len(sides) == 2 else torch.channels_last_3d
    is_in_planes = images.is_contiguous() and not images.is_contiguous(memory_format=last)
    if not is_in_planes or images.numel() == 0:
        return channels_last(images)
    copy = images.new_empty((batch, *sides, channels))
    launch.start(_copy_launch(images.shape, to_planes=False), images, copy)
    return copy


def copy_to_planes(planes: Tensor, source: Tensor) -> None:
    """From a vector-loadable [N, H, W, C] into a contiguous [N, C, H, W] of any floating dtype."""
    if planes.numel() > 0:
        launch.start(_copy_launch(planes.shape, to_planes=True), planes, source)


@functools.lru_cache(maxsize=_MOST_COPY_PLANS)
def _copy_launch(shape: torch.Size, to_planes: bool) -> Launch:
    from deform_compat.cuda.kernels import layout as kernels  # This imports Triton.

    batch, channels, *sides = shape
    area = math.prod(sides)
    tiling = copy_tiling(channels)
    return Launch(
        kernels.copy_to_planes if to_planes else kernels.copy_from_planes,
        grid=(batch * ceil_div(area, tiling.tile_pixels) * tiling.blocks, 1),
        numbers=((pack(area),),),
        constants=(),
        tiling=tiling,
    )


def outputs_last(weight: Tensor) -> Tensor:
    """From [O, C, kh, kw] to a vector-loadable [kh, kw, C, O]."""
    return vector_loadable(weight.movedim((0, 1), (-1, -2)))


def channels_first(tensor: Tensor) -> Tensor:
    """From [N, H, W, C] to a view of it as [N, C, H, W]."""
    return tensor.movedim(-1, 1)


def contiguous_if_given(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
