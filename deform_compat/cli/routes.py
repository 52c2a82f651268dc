"""The routes that ``info`` prints. They come from the same choice that a real call makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from deform_compat.core.calls import FLOAT_DTYPES, Call, dtype_name
from deform_compat.core.samples import random_aggregate, random_conv
from deform_compat.dispatch.routing import choose

_CHANNELS = 64  # Ascend's kernels decline some smaller layers


def describe_routes(device: str, forced: str | None) -> Iterator[str]:
    def conv(dtype: torch.dtype) -> Call:
        return random_conv(
            in_channels=_CHANNELS, out_channels=_CHANNELS, dtype=dtype, device=device
        )

    def aggregate(dtype: torch.dtype) -> Call:
        return random_aggregate(channels=_CHANNELS, dtype=dtype, device=device)

    for title, make, fast, backend in (
        ("deform_conv2d", conv, False, None),
        ("deform_conv2d, fast", conv, True, None),
        *([(f"deform_conv2d, backend={forced}", conv, False, forced)] if forced else []),
        ("deform_aggregate", aggregate, True, None),
    ):
        yield f"{device}, {title}"
        for dtype in FLOAT_DTYPES:
            inference, training = (
                _route(make, dtype, fast, training, backend) for training in (False, True)
            )
            if inference == training:
                yield f"  {dtype_name(dtype)}: {inference}"
            else:
                yield f"  {dtype_name(dtype)}, inference: {inference}"
                yield f"  {dtype_name(dtype)}, training: {training}"


def _route(
    make: Callable[[torch.dtype], Call],
    dtype: torch.dtype,
    fast: bool,
    training: bool,
    forced: str | None,
) -> str:
    try:
        return str(choose(make(dtype)._replace(fast=fast, training=training), forced))
    except Exception as error:  # the device may lack the dtype, or every back end decline
        return f"unavailable: {error}"
