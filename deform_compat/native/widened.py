"""Half types on torchvision's float32 kernel, in no more memory than its float16 kernel takes.

The kernel holds every sample at once, and its output's size follows from the input's. So a large
call is made in passes that each take every nth row or column, by a stride n times as long.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from deform_compat.core.cutting import ceil_div, even_slices
from deform_compat.native.kernels import images_at_once
from deform_compat.operators.backend import new_gradients
from deform_compat.operators.base import Gradients, Wanted, converted
from deform_compat.operators.conv.call import ConvCall

Backward = Callable[[ConvCall, Tensor, Wanted], Gradients]
_PASSES = 12
_FEW_VALUES = 2**22  # among samples and outputs: one pass then costs less than its launches would


def forward(call: ConvCall, kernel: Callable[[ConvCall], Tensor]) -> Tensor:
    if _is_small(call, len(call.input)):
        return kernel(converted(call, Tensor.float)).to(call.input.dtype)
    output = call.input.new_empty(call.output_shape)
    for images in even_slices(len(call.input), images_at_once(call)):
        for part, place in _passes(call, images):
            _store(kernel(part), output[place])
    return output


def backward(call: ConvCall, grad: Tensor, wanted: Wanted, kernel: Backward) -> Gradients:
    if _is_small(call, len(call.input)):
        return kernel(converted(call, Tensor.float), grad.float(), wanted)
    results, sums = new_gradients(call, {"input", "offset", "mask"}), dict[str, Tensor]()
    for images in even_slices(len(call.input), images_at_once(call)):
        for part, place in _passes(call, images):
            for name, found in kernel(part, _filled(grad[place], part.output_size), wanted).items():
                if name not in ("offset", "mask"):
                    sums[name] = sums[name].add_(found) if name in sums else found
                elif name in results:
                    _store(found, results[name][place])
        results["input"][images].copy_(sums.pop("input"))
    return results | sums


def _is_small(call: ConvCall, images: int) -> bool:
    _, outputs, *size = call.output_shape
    return images * math.prod(size) * (call.input.shape[1] * call.taps + outputs) <= _FEW_VALUES


def _passes(call: ConvCall, images: slice) -> Iterator[tuple[ConvCall, tuple[slice, ...]]]:
    """Each one's call in float32, and its place in the output, the offset and the mask."""
    (rows, columns), (stride_y, stride_x) = call.output_size, call.window.stride
    passes = 1 if _is_small(call, images.stop - images.start) else _PASSES
    down = min(passes, rows)
    across = min(passes // down, columns)
    size = ceil_div(rows, down), ceil_div(columns, across)
    window = call.window._replace(stride=(stride_y * down, stride_x * across))
    shared = call._replace(input=call.input[images], offset=None, mask=None, window=window)  # type: ignore[arg-type]
    shared = converted(shared, Tensor.float)
    for y, x in itertools.product(range(down), range(across)):
        place = images, slice(None), slice(y, None, down), slice(x, None, across)
        offset = _filled(call.offset[place], size)
        offset[:, 0::2].add_(y * stride_y)
        offset[:, 1::2].add_(x * stride_x)
        mask = None if call.mask is None else _filled(call.mask[place], size)
        yield shared._replace(offset=offset, mask=mask), place


def _filled(maps: Tensor, size: Sequence[int]) -> Tensor:
    """A copy in float32. A later pass may be a row or column short, and gets zeros there."""
    filled = maps.new_zeros((*maps.shape[:2], *size), dtype=torch.float32)
    filled[:, :, : maps.shape[2], : maps.shape[3]].copy_(maps)
    return filled


def _store(filled: Tensor, target: Tensor) -> None:
    target.copy_(filled[:, :, : target.shape[2], : target.shape[3]])
