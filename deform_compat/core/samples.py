"""Seeded random calls for probes, checks and benchmarks. The user's random state is untouched."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deform_compat.core.arguments import as_pair
from deform_compat.core.calls import AggregateCall, Call, ConvCall
from deform_compat.core.validation import aggregate_call, conv_call, make_window


class _Draw:
    def __init__(self, seed: int, device: torch.device | str) -> None:
        self._generator = torch.Generator(device="cpu").manual_seed(seed)
        self._device = device

    def __call__(self, shape: tuple[int, ...], dtype: torch.dtype, bound: float = 1.0) -> Tensor:
        """Uniform within the bound."""
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.uniform_(-bound, bound, generator=self._generator).to(dtype).to(self._device)


def random_conv(
    *,
    batch: int = 2,
    in_channels: int = 8,
    out_channels: int = 8,
    size: Any = (7, 9),
    kernel: Any = 3,
    stride: Any = 1,
    padding: Any = 1,
    dilation: Any = 1,
    groups: int = 1,
    offset_groups: int = 1,
    mask: bool = True,
    bias: bool = True,
    spread: float = 2.0,
    dtype: torch.dtype = torch.float32,
    offset_dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> ConvCall:
    """``spread`` bounds the offsets; ``offset_dtype`` is that of offset and mask."""
    draw = _Draw(seed, device)
    window = make_window(as_pair("kernel", kernel, 1), stride, padding, dilation)
    size = as_pair("size", size, 0)
    grid = tuple(max(length, 0) for length in window.output_size(*size))
    taps = window.kernel[0] * window.kernel[1]
    fan_in = max(in_channels // groups * taps, 1)
    return conv_call(
        draw((batch, in_channels, *size), dtype),
        draw((batch, 2 * offset_groups * taps, *grid), offset_dtype or dtype, spread),
        draw((out_channels, in_channels // groups, *window.kernel), dtype, 3 / fan_in**0.5),
        draw((out_channels,), dtype) if bias else None,
        draw((batch, offset_groups * taps, *grid), offset_dtype or dtype) if mask else None,
        window,
    )


def random_aggregate(
    *,
    batch: int = 2,
    channels: int = 8,
    size: Any = (7, 9),
    kernel: Any = 3,
    stride: Any = 1,
    padding: Any = 1,
    dilation: Any = 1,
    groups: int = 2,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    spread: float = 2.0,
    dtype: torch.dtype = torch.float32,
    offset_dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> AggregateCall:
    draw = _Draw(seed, device)
    window = make_window(as_pair("kernel", kernel, 1), stride, padding, dilation)
    size = as_pair("size", size, 0)
    grid = tuple(max(length, 0) for length in window.output_size(*size))
    samples = groups * (window.kernel[0] * window.kernel[1] - remove_center)
    return aggregate_call(
        draw((batch, *size, channels), dtype),
        draw((batch, *grid, 2 * samples), offset_dtype or dtype, spread),
        draw((batch, *grid, samples), offset_dtype or dtype),
        window,
        groups,
        offset_scale,
        remove_center,
    )


def random_grad(call: Call) -> Tensor:
    """A gradient for the call's output."""
    return _Draw(1, call.input.device)(call.output_shape, call.input.dtype)
