"""Seeded random tensors for probes, checks and benchmarks.

They come from NumPy, since torch refuses to draw under ``vmap``. The user's random state is
untouched.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from deform_compat.operators.base import Call


class Draw:
    def __init__(self, seed: int, device: torch.device | str) -> None:
        self._generator = np.random.default_rng(seed)
        self._device = device

    def __call__(
        self, shape: tuple[int, ...], dtype: torch.dtype, bound: float = 1.0, whole: bool = False
    ) -> Tensor:
        """Uniform within the bound, and rounded if ``whole``."""
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        if values.numel():  # not from_numpy, which torch 2.1 lacks beside NumPy 2
            drawn = self._generator.random(values.numel(), dtype=np.float32)
            values.view(-1).copy_(torch.frombuffer(drawn, dtype=torch.float32))
        values.mul_(2 * bound).sub_(bound)
        return (values.round_() if whole else values).to(dtype).to(self._device)


def random_grad(call: Call) -> Tensor:
    """A gradient for the call's output."""
    return Draw(1, call.input.device)(call.output_shape, call.input.dtype)
