"""Half types on torchvision's float32 kernel, in no more memory than its float16 kernel takes.

The kernel holds every sample at once, so a large call must be cut. It cannot be cut into bands of
rows, since the kernel derives the output's size from the input's. But a stride that is n times as
long gives every nth row or column. So a large call is made in passes, each of which computes one
such lattice of output pixels. With 2 passes down and 3 across, each pixel's pass is:

    0 1 2 0 1 2 0
    3 4 5 3 4 5 3
    0 1 2 0 1 2 0

The kernel always starts at the top left, so each pass adds its own start to the offsets.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.cutting import ceil_div, even_slices
from deform_compat.native.kernels import images_at_once
from deform_compat.operators.backend import new_gradients
from deform_compat.operators.base import Gradients, Place, Wanted
from deform_compat.operators.calls import converted
from deform_compat.operators.conv.call import ConvCall

Forward = Callable[[ConvCall], Tensor]
Backward = Callable[[ConvCall, Tensor, Wanted], Gradients]

_PASSES = 12
_FEW_VALUES = 2**22  # Up to this many samples and outputs, more launches are not worth it.


class _Pass(NamedTuple):
    call: ConvCall  # It is in float32.
    place: Place  # Where its pixels lie in the whole output, offset and mask.


def forward(call: ConvCall, kernel: Forward) -> Tensor:
    batch = call.input.shape[0]
    if _is_small(call, batch):
        return kernel(converted(call, Tensor.float)).to(call.input.dtype)
    output = call.input.new_empty(call.output_shape)
    for images in even_slices(batch, images_at_once(call)):
        for part in _passes(call, images):
            _store(kernel(part.call), output[part.place])
    return output


def backward(call: ConvCall, grad: Tensor, wanted: Wanted, kernel: Backward) -> Gradients:
    batch = call.input.shape[0]
    if _is_small(call, batch):
        return kernel(converted(call, Tensor.float), grad.float(), wanted)
    results = new_gradients(call, {"input", "offset", "mask"})  # These are in their own dtypes.
    sums: Gradients = {}  # Every pass adds to the input's, the weight's and the bias's, in float32.

    def run(part: _Pass) -> None:
        """It is a function so that a pass's gradients are freed before the next pass runs."""
        found = kernel(part.call, _padded(grad[part.place], part.call.output_size), wanted)
        for name, gradient in found.items():
            if name in ("offset", "mask"):
                if name in results:  # Without a mask, the kernel gives a dummy's gradient.
                    _store(gradient, results[name][part.place])
            elif name in sums:
                sums[name].add_(gradient)
            else:
                sums[name] = gradient

    for images in even_slices(batch, images_at_once(call)):
        for part in _passes(call, images):
            run(part)
        results["input"][images].copy_(sums.pop("input"))
    return results | sums


def _is_small(call: ConvCall, images: int) -> bool:
    """Whether that many of the call's images are best taken in one pass."""
    samples_per_pixel = call.input.shape[1] * call.taps
    outputs_per_pixel = call.weight.shape[0]
    pixels = images * math.prod(call.output_size)
    return pixels * (samples_per_pixel + outputs_per_pixel) <= _FEW_VALUES


def _passes(call: ConvCall, images: slice) -> Iterator[_Pass]:
    rows, columns = call.output_size
    stride_y, stride_x = call.window.stride
    passes = 1 if _is_small(call, images.stop - images.start) else _PASSES
    down = min(passes, rows)
    across = min(passes // down, columns)
    size = (ceil_div(rows, down), ceil_div(columns, across))
    shared = call._replace(
        input=call.input[images].float(),
        weight=call.weight.float(),
        bias=None if call.bias is None else call.bias.float(),
        window=call.window._replace(stride=(stride_y * down, stride_x * across)),
    )
    every_channel = slice(None)
    for row, column in itertools.product(range(down), range(across)):
        place = (images, every_channel, slice(row, None, down), slice(column, None, across))
        offset = _padded(call.offset[place], size)
        offset[:, 0::2].add_(row * stride_y)  # The channels are (y, x) pairs.
        offset[:, 1::2].add_(column * stride_x)
        mask = None if call.mask is None else _padded(call.mask[place], size)
        yield _Pass(shared._replace(offset=offset, mask=mask), place)


def _padded(maps: Tensor, size: Sequence[int]) -> Tensor:
    """A copy in float32. A later pass may be a row or a column short, and gets zeros there."""
    images, channels, rows, columns = maps.shape
    padded = maps.new_zeros((images, channels, *size), dtype=torch.float32)
    padded[:, :, :rows, :columns].copy_(maps)
    return padded


def _store(padded: Tensor, target: Tensor) -> None:
    """The reverse of ``_padded``."""
    rows, columns = target.shape[2:]
    target.copy_(padded[:, :, :rows, :columns])
