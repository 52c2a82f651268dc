"""Half types on torchvision's float32 kernel, in no more memory than its float16 kernel takes.

The kernel holds every sample at once, and its output's size follows from the input's. So a large
call is made in passes that each take every nth row or column, by a stride n times as long.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.native.kernels import images_at_once
from deform_compat.operators.backend import in_dtypes_of
from deform_compat.operators.base import Tensors, converted
from deform_compat.operators.conv.call import ConvCall

_PASSES = 12
_FEW_VALUES = 2**22  # among samples and outputs: one pass then costs less than its launches would


def forward(call: ConvCall, kernel: Callable[[ConvCall], Tensor]) -> Tensor:
    if _is_small(call, len(call.input)):
        return kernel(converted(call, Tensor.float)).to(call.input.dtype)
    output = call.input.new_empty(call.output_shape)
    for images in _image_runs(call):
        for part, place in _passes(call, images):
            _store(kernel(part), output[place])
    return output


def backward(
    call: ConvCall, grad: Tensor, wanted: Sequence[bool], kernel: Callable[..., Tensors]
) -> Tensors:
    if _is_small(call, len(call.input)):
        return in_dtypes_of(
            call, kernel(converted(call, Tensor.float), grad.float(), wanted), wanted
        )
    grad_input, grad_offset = (t.new_empty(t.shape) for t in (call.input, call.offset))
    grad_mask = None if call.mask is None else call.mask.new_empty(call.mask.shape)
    grad_weight = torch.zeros_like(call.weight, dtype=torch.float32)
    grad_bias = grad_weight.new_zeros(grad_weight.shape[0])
    for images in _image_runs(call):
        total = None
        for part, place in _passes(call, images):
            found: Any = kernel(part, _filled(grad[place], part.output_size), wanted)
            input, offset, weight, bias, mask = found
            total = input if total is None else total.add_(input)
            grad_weight += weight
            grad_bias += bias
            _store(offset, grad_offset[place])
            if grad_mask is not None:
                _store(mask, grad_mask[place])
            del found, input
        assert total is not None
        grad_input[images].copy_(total)
    return in_dtypes_of(call, (grad_input, grad_offset, grad_weight, grad_bias, grad_mask), wanted)


def _is_small(call: ConvCall, images: int) -> bool:
    _, outputs, *size = call.output_shape
    return images * math.prod(size) * (call.input.shape[1] * call.taps + outputs) <= _FEW_VALUES


def _image_runs(call: ConvCall) -> Iterator[slice]:
    step = images_at_once(call)
    return (slice(first, first + step) for first in range(0, call.input.shape[0], step))


def _passes(call: ConvCall, images: slice) -> Iterator[tuple[ConvCall, tuple[slice, ...]]]:
    """Each one's call in float32, and its place in the output, the offset and the mask."""
    (rows, columns), (stride_y, stride_x) = call.output_size, call.window.stride
    passes = 1 if _is_small(call, images.stop - images.start) else _PASSES
    down = min(passes, rows)
    across = min(passes // down, columns)
    size = -(-rows // down), -(-columns // across)
    window = call.window._replace(stride=(stride_y * down, stride_x * across))
    shared = call._replace(
        input=call.input[images].float(),
        weight=call.weight.float(),
        bias=None if call.bias is None else call.bias.float(),
        window=window,
    )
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
