"""The buffers in which a backward kernel sums the gradients of an image, its offsets and its mask.

Floats that are added atomically depend on the order. So in deterministic mode the image's shares
are added as 64-bit integers, in units small enough to beat float32. NaN and infinity go to the
floats, where their order does not matter. Each run of channels has its own copy of the others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from deform_compat.cuda.tiling import Tiling
from deform_compat.operators.base import Tensors


class Sums:
    def __init__(
        self, tensors: Tensors, wanted: Sequence[bool], tiling: Tiling, units: Tensor | None
    ) -> None:
        """``tensors`` are a channels-last image, its offsets and its mask."""
        (image, *others), (of_image, *of_others) = tensors, wanted
        self._units, self._copies = units, tiling.copies
        self.flags = tuple(map(float, wanted))  # Triton compiles anew for an integer 1
        floats = _buffer(image, of_image, torch.float32, zeros=True)
        integers = floats if units is None else _buffer(image, of_image, torch.int64, zeros=True)
        shared = not tiling.run_is_offset_group
        rest = [
            _buffer(t, want, torch.float32 if shared else t.dtype, shared, tiling.copies)
            for t, want in zip(others, of_others)
        ]
        self.tensors = (floats, integers, floats if units is None else units, *rest)

    def results(self) -> list[Tensor]:
        image, integers, _, *rest = self.tensors
        if self._units is not None:
            image.addcdiv_(integers.float(), self._units)
        return [image, *[t.sum(dim=0) if self._copies > 1 else t for t in rest]]


def _buffer(like: Tensor, wanted: bool, dtype: torch.dtype, zeros: bool, copies: int = 1) -> Tensor:
    """If it is not wanted, only its dtype matters."""
    shape = (1,) if not wanted else like.shape if copies == 1 else (copies, *like.shape)
    return (like.new_zeros if wanted and zeros else like.new_empty)(shape, dtype=dtype)


def units_for(factors: Sequence[Tensor | None], terms: int) -> Tensor | None:
    """Integers in a float of 1, for a sum of so many products of these tensors' values.

    None unless in deterministic mode. It stays on the device, so nothing waits.
    """
    if not torch.are_deterministic_algorithms_enabled():
        return None
    largest = [t.nan_to_num(0, 0, 0).abs_().max().float() for t in factors if t is not None]
    bits = torch.stack(largest).log2_().sum() + math.log2(terms)
    return (61 - bits).floor_().clamp_(-126, 126).exp2_().reshape(1)
