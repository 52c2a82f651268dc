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
    """Each call gives the next random tensor. One seed gives the same values on every device."""

    def __init__(self, seed: int, device: torch.device | str) -> None:
        self._generator = np.random.default_rng(seed)
        self._device = device

    def __call__(
        self, shape: tuple[int, ...], dtype: torch.dtype, bound: float = 1.0, whole: bool = False
    ) -> Tensor:
        """The values are uniform from ``-bound`` to ``bound``, and rounded if ``whole``."""
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        if values.numel() > 0:  # frombuffer refuses an empty buffer.
            drawn = self._generator.random(values.numel(), dtype=np.float32)
            # from_numpy does not work in torch 2.1 beside NumPy 2.
            values.view(-1).copy_(torch.frombuffer(drawn, dtype=torch.float32))
        values.mul_(2 * bound).sub_(bound)
        if whole:
            values.round_()
        return values.to(dtype).to(self._device)


def random_grad(call: Call) -> Tensor:
    """A gradient for the call's output."""
    draw = Draw(seed=1, device=call.input.device)
    return draw(call.output_shape, call.input.dtype)
