"""What differs between torchvision's kernels, from their source."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

import torch

from deform_compat.core.torch_state import device_type
from deform_compat.operators.conv.call import ConvCall


class Kernel(NamedTuple):
    """The defaults are the CPU kernel's, which the others were copied from."""

    images_at_once: int | None = 32  # the batch's largest divisor up to this; None is all of it
    widens_indices: bool = False  # to 64 bits, once its column buffer needs them
    nan_is_pixel_zero: bool = False  # PTX and Metal say so, if neither type has 64 bits
    ignores_storage_offset: bool = False


KERNELS = {
    "cuda": Kernel(widens_indices=True, nan_is_pixel_zero=True),
    "xpu": Kernel(widens_indices=True),
    "mps": Kernel(images_at_once=None, nan_is_pixel_zero=True, ignores_storage_offset=True),
}
_OTHER = Kernel()


def kernel_for(call: ConvCall) -> Kernel:
    return KERNELS.get(device_type(call.input), _OTHER)


def misses_current_stream(device: torch.device) -> bool:
    """On a side stream the CUDA kernel would race with its inputs, and no graph would record it."""
    if not (_ignores_streams() and torch.cuda.is_initialized()):
        return False
    is_side_stream = torch.cuda.current_stream(device) != torch.cuda.default_stream(device)
    return bool(is_side_stream or torch.cuda.is_current_stream_capturing())


@functools.cache
def _ignores_streams() -> bool:
    import torchvision

    return tuple(map(int, re.findall(r"\d+", torchvision.__version__)[:2])) < (0, 29)


def images_at_once(call: ConvCall) -> int:
    batch, most = call.input.shape[0], kernel_for(call).images_at_once
    return batch if most is None else max(n for n in range(1, most + 1) if batch % n == 0)


def overflows(call: ConvCall) -> bool:
    """Whether an index would pass 2**31 in a 32-bit integer."""
    if _is_small(call):
        return False
    columns, others = _largest_indices(call)
    if kernel_for(call).widens_indices and columns > 2**31:
        return False
    return max(columns, others) >= 2**31


def survives_nan(call: ConvCall) -> bool:
    """Whether a NaN coordinate reads inside the image, and gives a NaN sample."""
    if not kernel_for(call).nan_is_pixel_zero or call.input.dtype == torch.float64:
        return False
    return call.input.numel() > 0 and (_is_small(call) or _largest_indices(call)[0] < 2**31)


def _is_small(call: ConvCall) -> bool:
    return call.input.numel() + call.offset.numel() * call.input.size(1) < 2**31


def _largest_indices(call: ConvCall) -> tuple[int, int]:
    """Into the column buffer, and into the input or the offsets."""
    _, channels, height, width = call.input.shape
    _, offset_channels, rows, columns = call.offset.shape
    images = images_at_once(call)
    others = max(offset_channels * rows * columns, channels * height * width)
    return images * channels * call.taps * rows * columns, images * others
