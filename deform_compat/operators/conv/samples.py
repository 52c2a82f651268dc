"""Random convolutions, and the layers that are checked."""

import math
from typing import Any

from deform_compat.operators import window
from deform_compat.operators.conv.call import ConvCall, validate
from deform_compat.operators.draw import Draw

CASES: dict[str, dict[str, Any]] = {
    **window.CASES,
    "no mask or bias": {"mask": False, "bias": False},
    "13 channels": {"in_channels": 13, "out_channels": 5},
    "offset groups": {"in_channels": 32, "offset_groups": 4},
    "weight groups": {"in_channels": 64, "out_channels": 64, "groups": 8},
    "both kinds of groups": {"in_channels": 24, "groups": 2, "offset_groups": 3},
    "depthwise": {"groups": 8},
    "64 channels": {"in_channels": 64, "out_channels": 128},
    "256 channels": {"in_channels": 256, "out_channels": 64, "batch": 1},
    "realistic width": {**window.WIDE_ROWS, "in_channels": 256},
    # The weight's gradient is then a sum of over 2**15 terms.
    "realistic area": {
        **{"batch": 1, "size": (130, 260), "kernel": 1, "padding": 0},
        **{"in_channels": 16, "out_channels": 16},
    },
}
# Other ranks run on the same kernels, so these try only the way there and back.
_GROUPED = {"in_channels": 24, "groups": 2, "offset_groups": 3, "mask": False, "kernel": 2}
LINE_CASES: dict[str, dict[str, Any]] = {
    "whole-number offsets": {"whole": True},
    "groups and stride": {**_GROUPED, "stride": 2, "dilation": 3},
}
VOLUME_CASES = {**LINE_CASES, "tall slices": {"size": (2, 130, 2), "kernel": (2, 1, 2), "batch": 1}}
_SIZES = {1: (19,), 2: (7, 9), 3: (3, 4, 5)}


def random_conv(
    in_channels: int = 8,
    out_channels: int = 8,
    groups: int = 1,
    offset_groups: int = 1,
    mask: bool = True,
    bias: bool = True,
    rank: int = 2,
    **common: Any,
) -> ConvCall:
    like = window.Sample(**{"size": _SIZES[rank], **common})
    (frame, size, grid), draw = like.geometry(rank), Draw(like.seed, like.device)
    taps, exact = math.prod(frame.kernel), like.offset_dtype or like.dtype
    bound = 3 / max(in_channels // groups * taps, 1) ** 0.5
    tensors = (
        draw((like.batch, in_channels, *size), like.dtype),
        draw((like.batch, rank * offset_groups * taps, *grid), exact, like.spread, like.whole),
        draw((out_channels, in_channels // groups, *frame.kernel), like.dtype, bound),
        draw((out_channels,), like.dtype) if bias else None,
        draw((like.batch, offset_groups * taps, *grid), exact) if mask else None,
    )
    return validate(tensors, (*frame[1:], False, rank != 2), rank=rank)
