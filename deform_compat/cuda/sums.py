"""The buffers in which a backward kernel sums the gradients of an image, its offsets and its mask.

A sum of floats that are added atomically depends on their order. Deterministic mode avoids that:

- The image's shares are added as 64-bit integers, in units small enough to beat float32. NaN and
  infinity still go to the floats, where their order does not matter.
- Each run of channels writes its own copy of the other two gradients, and the host adds those up.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.cuda.arguments import SumBuffers, WantedFlags
from deform_compat.cuda.requirements import has_vector_atomics
from deform_compat.cuda.tiling import Summation, Tiling

_MOST_SUM_BITS = 61  # This leaves a 64-bit integer its sign, and room for rounding in the bound.
_MOST_FLOAT32_EXPONENT = 126


class Sampled(NamedTuple):
    """The tensors that make up the samples, or their gradients. The image is channels-last."""

    image: Tensor
    offset: Tensor
    mask: Tensor


class SampledNames(NamedTuple):
    """What an operator calls those three tensors."""

    image: str
    offset: str
    mask: str

    def flags(self, wanted: Collection[str]) -> WantedFlags:
        return WantedFlags(
            image=float(self.image in wanted),
            offset=float(self.offset in wanted),
            mask=float(self.mask in wanted),
        )


class Sums:
    """The buffers for one launch. ``units`` is the result of ``units_for``."""

    def __init__(
        self, like: Sampled, wanted: WantedFlags, tiling: Tiling, units: Tensor | None
    ) -> None:
        self._has_integers = units is not None
        self._copies = tiling.copies
        floats = _image_buffer(like.image, wanted.image, torch.float32)
        if units is None:
            # The kernel uses neither of these, so any tensor can hold their places.
            integers = units = floats
        else:
            integers = _image_buffer(like.image, wanted.image, torch.int64)
        self.buffers = SumBuffers(
            image_floats=floats,
            image_integers=integers,
            units=units,
            offset=_coordinate_buffer(like.offset, wanted.offset, tiling),
            mask=_coordinate_buffer(like.mask, wanted.mask, tiling),
        )

    def results(self) -> Sampled:
        """The gradients, once the kernel has run. Those that were not wanted are meaningless."""
        buffers = self.buffers
        if self._has_integers:
            buffers.image_floats.addcdiv_(buffers.image_integers.float(), buffers.units)
        if self._copies == 1:
            return Sampled(buffers.image_floats, buffers.offset, buffers.mask)
        return Sampled(buffers.image_floats, buffers.offset.sum(dim=0), buffers.mask.sum(dim=0))


def _image_buffer(image: Tensor, is_wanted: float, dtype: torch.dtype) -> Tensor:
    if not is_wanted:
        return _placeholder(image, dtype)
    return image.new_zeros(image.shape, dtype=dtype)


def _coordinate_buffer(like: Tensor, is_wanted: float, tiling: Tiling) -> Tensor:
    """For the offsets or the mask. If a run is a whole offset group, there is nothing to sum."""
    dtype = like.dtype if tiling.run_is_offset_group else torch.float32
    if not is_wanted:
        return _placeholder(like, dtype)
    shape = like.shape if tiling.copies == 1 else (tiling.copies, *like.shape)
    if tiling.run_is_offset_group:
        return like.new_empty(shape, dtype=dtype)
    return like.new_zeros(shape, dtype=dtype)


def _placeholder(like: Tensor, dtype: torch.dtype) -> Tensor:
    """It has the dtype of the buffer that it stands for, so that the same kernel runs."""
    return like.new_empty((1,), dtype=dtype)


def summation_on(device: torch.device) -> Summation:
    return Summation(
        repeatable=torch.are_deterministic_algorithms_enabled(),
        vector_atomics=has_vector_atomics(device),
    )


def units_for(factors: Sequence[Tensor | None], terms: int) -> Tensor | None:
    """In deterministic mode, how many integers make a float of 1. Otherwise None.

    It is the largest power of two at which a sum cannot overflow, if the sum has so many terms and
    each is a product of one value from each factor. It stays on the device, so nothing waits.
    """
    if not torch.are_deterministic_algorithms_enabled():
        return None
    largest = [_largest_finite(factor) for factor in factors if factor is not None]
    bits_of_largest_sum = torch.stack(largest).log2_().sum() + math.log2(terms)
    exponent = (_MOST_SUM_BITS - bits_of_largest_sum).floor_()
    return exponent.clamp_(-_MOST_FLOAT32_EXPONENT, _MOST_FLOAT32_EXPONENT).exp2_().reshape(1)


def _largest_finite(values: Tensor) -> Tensor:
    return values.nan_to_num(nan=0, posinf=0, neginf=0).abs_().max().float()
