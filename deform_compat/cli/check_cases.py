"""The calls that ``check`` makes. Each convolution has one feature that a kernel may get wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from deform_compat.core.calls import HALF_DTYPES
from deform_compat.core.samples import random_aggregate, random_conv

NAN_OFFSETS, HUGE_OFFSETS = "NaN offsets", "huge offsets"

_WINDOWS: dict[str, dict[str, Any]] = {
    "3x3": {},
    "zero offsets": {"spread": 0.0, "size": (7, 33)},
    "1x1 kernel": {"kernel": 1, "padding": 0},
    "unequal kernel and padding": {"kernel": (2, 5), "padding": (0, 2)},
    "stride": {"stride": (2, 3), "size": (11, 17)},
    "dilation": {"dilation": (2, 3), "padding": (2, 3)},
    "wide image": {"batch": 1, "size": (2, 250)},
}
_LAYERS: dict[str, dict[str, dict[str, Any]]] = {
    "deform_conv2d": {
        "no mask or bias": {"mask": False, "bias": False},
        "13 channels": {"in_channels": 13, "out_channels": 5},
        "offset groups": {"in_channels": 32, "offset_groups": 4},
        "weight groups": {"in_channels": 64, "out_channels": 64, "groups": 8},
        "both kinds of groups": {"in_channels": 24, "groups": 2, "offset_groups": 3},
        "depthwise": {"groups": 8},
        "64 channels": {"in_channels": 64, "out_channels": 128},
        "256 channels": {"in_channels": 256, "out_channels": 64, "batch": 1},
    },
    "deform_aggregate": {
        "13 channels per group": {"channels": 39, "groups": 3},
        "32 channels per group": {"channels": 128, "groups": 4},
        "offset_scale and remove_center": {"offset_scale": 2.0, "remove_center": True},
    },
}


def cases(operator: str, dtype: torch.dtype, device: str) -> Iterator[tuple[str, Any]]:
    make: Any = random_conv if operator == "deform_conv2d" else random_aggregate

    def moved(call: Any) -> Any:
        return call.with_tensors([None if t is None else t.to(device) for t in call.tensors])

    for name, options in {**_WINDOWS, **_LAYERS[operator]}.items():
        yield name, make(dtype=dtype, device=device, **options)
    if dtype in HALF_DTYPES:
        yield "float32 offsets", make(dtype=dtype, offset_dtype=torch.float32, device=device)
    call = make(dtype=dtype, spread=4.0)
    yield "whole-number offsets", moved(call._replace(offset=call.offset.float().round().to(dtype)))
    # Last, since a kernel that mishandles these may take the device down.
    for name, values in ((HUGE_OFFSETS, [1e10, -math.inf, 2.0**31]), (NAN_OFFSETS, [math.nan] * 3)):
        call = make(dtype=dtype)
        call.offset.view(-1)[[0, 301, -1]] = torch.tensor(values).to(dtype)
        yield name, moved(call)
