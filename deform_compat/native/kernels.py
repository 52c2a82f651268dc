"""What torchvision's kernels can index.

A kernel takes a few images at once. It writes all their samples into one buffer, the columns, and
multiplies that by the weight.
"""

import torch

from deform_compat.core.device import TorchvisionKernel, device_of
from deform_compat.operators.conv.call import ConvCall

_INT32_LIMIT = 2**31


def kernel_for(call: ConvCall) -> TorchvisionKernel:
    return device_of(call.input).torchvision


def images_at_once(call: ConvCall) -> int:
    """The batch's largest divisor that is within the kernel's limit."""
    batch = call.input.shape[0]
    most = kernel_for(call).images_at_once
    if most is None:
        return batch
    return max(images for images in range(1, most + 1) if batch % images == 0)


def overflows(call: ConvCall) -> bool:
    """Whether an index would not fit the 32-bit integer that the kernel holds it in."""
    if _is_surely_small(call):
        return False
    columns = _column_values(call)
    if kernel_for(call).widens_indices and columns > _INT32_LIMIT:
        return False
    images = images_at_once(call)
    offsets = images * call.offset.shape[1:].numel()
    inputs = images * call.input.shape[1:].numel()
    return max(columns, offsets, inputs) >= _INT32_LIMIT


def survives_nan(call: ConvCall) -> bool:
    """Whether a NaN coordinate reads inside the image, and gives a NaN sample."""
    if not kernel_for(call).nan_is_pixel_zero or call.input.numel() == 0:
        return False
    # NaN becomes pixel zero only if neither the coordinate nor the index has 64 bits.
    if call.input.dtype == torch.float64:
        return False
    return _is_surely_small(call) or _column_values(call) < _INT32_LIMIT


def _is_surely_small(call: ConvCall) -> bool:
    """A quick upper bound on every index, which spares most calls the exact count."""
    return call.input.numel() + call.offset.numel() * call.input.size(1) < _INT32_LIMIT


def _column_values(call: ConvCall) -> int:
    channels = call.input.shape[1]
    output_pixels = call.offset.shape[2:].numel()
    return images_at_once(call) * channels * call.taps * output_pixels
