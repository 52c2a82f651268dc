"""Makes NaN, infinite and huge offsets safe for kernels that turn them into addresses."""

import torch

from deform_compat.operators.conv.call import ConvCall

SAFE_OFFSET = 2**30  # added to any pixel, it still fits a 32-bit integer
_FLOAT16_MAX = 65504


def reach(call: ConvCall) -> int:
    """An offset of this size takes any tap well outside the image."""
    window = call.window
    return 2 * max(
        length + 2 * window.padding[axis] + window.dilation[axis] * window.kernel[axis] + 2
        for axis, length in enumerate(call.image_size)
    )


def with_bounded_offsets(call: ConvCall, limit: int) -> ConvCall:
    """The same results and gradients from offsets within ``limit``, with no device sync.

    A NaN offset becomes a sample outside the image with a NaN mask, so the new call has a mask.
    """
    offset, mask = call.offset, call.mask
    bound = float(min(limit, _FLOAT16_MAX) if offset.dtype == torch.float16 else limit)
    bounded = offset.clamp(-bound, bound)
    # 0 wherever both axes are numbers, NaN elsewhere.
    poison = bounded.detach()[:, 0::2] * 0 + bounded.detach()[:, 1::2] * 0
    mask = poison + 1 if mask is None else mask + poison.to(mask.dtype)
    return call._replace(offset=bounded.masked_fill(bounded != bounded, bound), mask=mask)
