"""Makes NaN, infinite and huge offsets safe for kernels that turn them into addresses.

Such a sample is moved outside the image, and the outputs that use a NaN one are marked afterwards.
Nothing here waits for the device.
"""

import math

import torch
from torch import Tensor

from deform_compat.operators.conv.call import ConvCall

SAFE_OFFSET = 2**30  # added to any pixel, it still fits a 32-bit integer
_FLOAT16_MAX = 65504


def reach(call: ConvCall) -> float:
    """An offset of this size takes any tap well outside the image."""
    window = call.window
    length = 2 * max(
        length + 2 * window.padding[axis] + window.dilation[axis] * window.kernel[axis] + 2
        for axis, length in enumerate(call.image_size)
    )
    return float(min(length, _FLOAT16_MAX) if call.offset.dtype == torch.float16 else length)


def finite(call: ConvCall) -> Tensor:
    """The offsets, with NaN and infinity replaced."""
    bound = reach(call)
    return call.offset.nan_to_num(bound, bound, -bound)


def bounded(call: ConvCall) -> Tensor:
    """The offsets within ``reach``. NaN stays."""
    bound = reach(call)
    return call.offset.clamp(-bound, bound)


def finite_and_bounded(call: ConvCall) -> Tensor:
    return bounded(call).nan_to_num_(reach(call))


def mark_nan_samples(output: Tensor, call: ConvCall) -> Tensor:
    """Puts NaN in the outputs that use a sample with a NaN offset. It may overwrite ``output``."""
    output, spoilt = output.contiguous(), call.offset.isnan()
    if call.groups == 1:
        return output.masked_fill_(spoilt.any(dim=1, keepdim=True), math.nan)
    # Cut the channels into runs that each lie in one offset group and one weight group.
    runs = math.lcm(call.groups, call.offset_groups)
    spoilt = spoilt.unflatten(1, (call.offset_groups, -1)).any(dim=2, keepdim=True)
    if runs != call.groups or call.offset_groups not in (1, runs):
        spoilt = spoilt.expand(-1, -1, runs // call.offset_groups, -1, -1).flatten(1, 2)
        spoilt = spoilt.unflatten(1, (call.groups, -1)).any(dim=2, keepdim=True)
    output.unflatten(1, (call.groups, -1)).masked_fill_(spoilt, math.nan)
    return output
