"""Makes NaN, infinite and huge offsets safe for kernels that turn them into addresses.

Such a sample is moved outside the image, and the outputs that use a NaN one are marked afterwards.
Nothing here waits for the device.
"""

import math

import torch
from torch import Tensor

from deform_compat.operators.conv.call import ConvCall

SAFE_OFFSET = 2**30  # Added to any pixel's position, it still fits a 32-bit integer.
_LARGEST_FLOAT16 = 65504


def reach(call: ConvCall) -> float:
    """An offset of this size takes any tap well outside the image."""
    window = call.window
    axes = zip(call.image_size, window.padding, window.dilation, window.kernel)
    just_outside = max(
        length + 2 * padding + dilation * side + 2 for length, padding, dilation, side in axes
    )
    well_outside = 2 * just_outside
    if call.offset.dtype == torch.float16:
        return float(min(well_outside, _LARGEST_FLOAT16))
    return float(well_outside)


def finite(call: ConvCall) -> Tensor:
    """The offsets, with ``reach`` in place of NaN and infinity. Huge ones stay."""
    bound = reach(call)
    return call.offset.nan_to_num(nan=bound, posinf=bound, neginf=-bound)


def bounded(call: ConvCall) -> Tensor:
    """The offsets, clamped to ``reach``. NaN stays."""
    bound = reach(call)
    return call.offset.clamp(-bound, bound)


def finite_and_bounded(call: ConvCall) -> Tensor:
    """The offsets, clamped to ``reach`` and with that in place of NaN."""
    return bounded(call).nan_to_num_(nan=reach(call))


def mark_nan_samples(output: Tensor, call: ConvCall) -> Tensor:
    """Puts NaN in the outputs that use a sample with a NaN offset. It may overwrite ``output``."""
    output = output.contiguous()
    is_nan = call.offset.isnan()
    if call.groups == 1:
        return output.masked_fill_(is_nan.any(dim=1, keepdim=True), math.nan)
    is_spoilt = _spoilt_weight_groups(is_nan, call)
    output.unflatten(1, (call.groups, -1)).masked_fill_(is_spoilt, math.nan)
    return output


def _spoilt_weight_groups(is_nan: Tensor, call: ConvCall) -> Tensor:
    """Where each weight group reads a NaN sample. It broadcasts to [N, groups, 1, Ho, Wo]."""
    by_offset_group = _any_in_each(is_nan, call.offset_groups)
    if call.offset_groups in (1, call.groups):
        return by_offset_group
    # The channels are cut into runs that each lie in one offset group and one weight group.
    runs = math.lcm(call.groups, call.offset_groups)
    by_run = by_offset_group.expand(-1, -1, runs // call.offset_groups, -1, -1).flatten(1, 2)
    return _any_in_each(by_run, call.groups)


def _any_in_each(flags: Tensor, groups: int) -> Tensor:
    """From [N, groups * members, Ho, Wo] to [N, groups, 1, Ho, Wo]."""
    return torch.unflatten(flags, 1, (groups, -1)).any(dim=2, keepdim=True)
