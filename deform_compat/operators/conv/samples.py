"""Random convolutions, and the layers that are checked."""

import math
from typing import Any

from deform_compat.operators import window
from deform_compat.operators.base import SampleOptions
from deform_compat.operators.conv.call import ConvCall, ConvOptions, ConvTensors, validate
from deform_compat.operators.draw import Draw

CASES: dict[str, SampleOptions] = {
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
        "batch": 1,
        "size": (130, 260),
        "kernel": 1,
        "padding": 0,
        "in_channels": 16,
        "out_channels": 16,
    },
}
# Other ranks share their products with two dimensions, so these try mainly the sampling.
_GROUPED = {"in_channels": 24, "groups": 2, "offset_groups": 3, "mask": False, "kernel": 2}
LINE_CASES: dict[str, SampleOptions] = {
    "whole-number offsets": {"whole": True},
    "groups and stride": {**_GROUPED, "stride": 2, "dilation": 3},
}
VOLUME_CASES: dict[str, SampleOptions] = {
    **LINE_CASES,
    "unequal axes": {
        "kernel": (3, 1, 2),
        "stride": (2, 1, 1),
        "padding": (2, 0, 1),
        "size": (5, 6, 7),
    },
    "32 channels": {"in_channels": 32, "out_channels": 32, "batch": 1, "kernel": 2},
    "realistic width": {
        "batch": 1,
        "size": (2, 3, 260),
        "kernel": 2,
        "stride": (1, 2, 13),
        "in_channels": 256,
    },
}
_SIZE_OF_RANK = {1: (19,), 2: (7, 9), 3: (3, 4, 5)}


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
    """``common`` has fields of ``window.Sample``."""
    like = window.Sample(**{"size": _SIZE_OF_RANK[rank], **common})
    frame, image_size, output_size = like.geometry(rank)
    draw = Draw(like.seed, like.device)
    taps = math.prod(frame.kernel)
    samples = offset_groups * taps
    offset_dtype = like.offset_dtype or like.dtype
    weight_bound = 3 / max(in_channels // groups * taps, 1) ** 0.5  # Outputs stay near 1.
    offset_shape = (like.batch, rank * samples, *output_size)
    tensors = ConvTensors(
        input=draw((like.batch, in_channels, *image_size), like.dtype),
        offset=draw(offset_shape, offset_dtype, like.spread, like.whole),
        weight=draw((out_channels, in_channels // groups, *frame.kernel), like.dtype, weight_bound),
        bias=draw((out_channels,), like.dtype) if bias else None,
        mask=draw((like.batch, samples, *output_size), offset_dtype) if mask else None,
    )
    options = ConvOptions(
        frame.stride, frame.padding, frame.dilation, zero_edge=False, fast=rank != 2
    )
    return validate(tensors, options, rank=rank)
