"""What torchvision's kernels can index."""

import torch

from deform_compat.core.device import TorchvisionKernel, device_of
from deform_compat.operators.conv.call import ConvCall


def kernel_for(call: ConvCall) -> TorchvisionKernel:
    return device_of(call.input).torchvision


def images_at_once(call: ConvCall) -> int:
    batch, most = call.input.shape[0], kernel_for(call).images_at_once
    return batch if most is None else max(n for n in range(1, most + 1) if batch % n == 0)


def overflows(call: ConvCall) -> bool:
    """Whether an index would pass 2**31 in a 32-bit integer."""
    if _is_small(call):
        return False
    columns, images = _columns(call), images_at_once(call)
    others = images * max(call.offset.shape[1:].numel(), call.input.shape[1:].numel())
    if kernel_for(call).widens_indices and columns > 2**31:
        return False
    return max(columns, others) >= 2**31


def survives_nan(call: ConvCall) -> bool:
    """Whether a NaN coordinate reads inside the image, and gives a NaN sample."""
    if not kernel_for(call).nan_is_pixel_zero or call.input.dtype == torch.float64:
        return False
    return call.input.numel() > 0 and (_is_small(call) or _columns(call) < 2**31)


def _is_small(call: ConvCall) -> bool:
    return call.input.numel() + call.offset.numel() * call.input.size(1) < 2**31


def _columns(call: ConvCall) -> int:
    """The values in the kernel's buffer of samples."""
    return images_at_once(call) * call.input.shape[1] * call.taps * call.offset.shape[2:].numel()
