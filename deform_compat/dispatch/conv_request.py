"""Reduces the many ways to ask for a convolution to one validated call."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import ArgumentTypeError, check_tensors
from deform_compat.core.calls import ConvCall, Window
from deform_compat.core.torch_state import (
    device_type,
    is_autocast_enabled,
    is_plain_eager,
    is_recording,
    is_tracing,
    tracing_suspended,
)
from deform_compat.core.validation import conv_call, kernel_of, make_window
from deform_compat.dispatch.autocast import cast_for_conv, casts
from deform_compat.dispatch.execute import needs_grad

_NAMES = ("input", "offset", "weight", "bias", "mask")

# Validation costs as much as a tiny kernel, so its findings are kept for ordinary calls.
_validated: dict[tuple[Any, ...], tuple[Window, int, int]] = {}
_VALIDATED_LIMIT = 4096


class ConvRequest(NamedTuple):
    """A call, and what remains to be done to its result."""

    call: ConvCall
    plain: bool  # ordinary tensors, and nothing is recording
    unbatched: bool
    result_dtype: torch.dtype | None  # if autocast changed the tensors
    late_bias: Tensor | None  # of another dtype: torchvision adds it with type promotion

    def finish(self, output: Tensor) -> Tensor:
        if self.late_bias is not None:
            output = output + self.late_bias.reshape(1, -1, 1, 1)
        if self.result_dtype is not None and output.dtype != self.result_dtype:
            output = output.to(self.result_dtype)
        return output.squeeze(0) if self.unbatched else output


def conv_request(
    tensors: tuple[Any, ...],
    stride: Any,
    padding: Any,
    dilation: Any,
    fast: bool,
    zero_edge: bool = False,
    in_kernel: bool = False,
) -> ConvRequest:
    """``tensors`` are input, offset, weight, bias and mask.

    ``in_kernel`` says that the dispatcher has dealt with autocast, autograd and recording.
    """
    arguments = (stride, padding, dilation)
    if is_recording():
        return _request(tensors, *arguments, fast, zero_edge, in_kernel)
    try:
        signature = _signature(tensors, arguments)
        found = _validated.get(signature)
    except (AttributeError, RuntimeError, TypeError):  # not ordinary tensors
        return _request(tensors, *arguments, fast, zero_edge, in_kernel)
    if found is not None and (in_kernel or not is_autocast_enabled(device_type(tensors[0]))):
        training = not in_kernel and needs_grad(tensors)
        call = tuple.__new__(ConvCall, (*tensors, *found, zero_edge, fast, training))
        return ConvRequest(call, True, False, None, None)
    request = _request(tensors, *arguments, fast, zero_edge, in_kernel)
    call = request.call
    unchanged = all(a is b for a, b in zip(tensors, call.tensors))
    literal = all(type(value) in (int, tuple, list, str) for value in arguments)
    if unchanged and literal and is_plain_eager(tensors):
        if len(_validated) >= _VALIDATED_LIMIT:
            _validated.clear()
        _validated[signature] = call.window, call.groups, call.offset_groups
    return request


def _signature(tensors: tuple[Any, ...], arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """All that validation looks at. As text, a stride of 1.0 differs from one of 1."""
    return repr(arguments), *[
        None
        if t is None
        else (type(t), t.shape, t.dtype, t.is_cpu or t.device, t.layout, t.is_neg())
        for t in tensors
    ]


def _request(
    tensors: tuple[Any, ...],
    stride: Any,
    padding: Any,
    dilation: Any,
    fast: bool,
    zero_edge: bool,
    in_kernel: bool,
) -> ConvRequest:
    """Old versions of ``torch.compile`` trace this, but no property or ``_replace`` of a call."""
    check_tensors(_NAMES, tensors, optional=("bias", "mask"))
    plain = in_kernel or is_plain_eager(tensors)
    result_dtype = None
    if not in_kernel and is_autocast_enabled(tensors[0].device.type) and casts(tensors, fast):
        result_dtype, tensors = tensors[0].dtype, cast_for_conv(tensors, fast)
    input, offset, weight, bias, mask = tensors

    unbatched = input.dim() == offset.dim() == 3 and (mask is None or mask.dim() == 3)
    if unbatched:
        input, offset, mask = input[None], offset[None], None if mask is None else mask[None]
    if bias is not None and bias.dim() != 1:
        bias = bias.reshape(-1)

    padding_name = _padding_name(padding)
    arguments = (input, offset, weight, bias, mask, stride, padding, dilation, padding_name)
    if not plain and is_tracing():
        with tracing_suspended():
            call = _validate(*arguments, sizes=True)
    else:
        call = _validate(*arguments, sizes=plain)
    if padding_name == "same":
        input = _pad_far_sides(input, call.window)

    late_bias = None
    if bias is not None and bias.dtype != input.dtype:
        bias, late_bias = None, bias
    training = not in_kernel and needs_grad((input, offset, weight, bias, mask))
    geometry = (call.window, call.groups, call.offset_groups)
    call = ConvCall(input, offset, weight, bias, mask, *geometry, zero_edge, fast, training)
    return ConvRequest(call, plain, unbatched, result_dtype, late_bias)


def _padding_name(padding: Any) -> str | None:
    """``DeformConv2d`` turns a string into a tuple of its letters."""
    if isinstance(padding, (tuple, list)) and padding and isinstance(padding[0], str):
        padding = "".join(map(str, padding))
    if not isinstance(padding, str):
        return None
    if padding not in ("same", "valid"):
        raise ArgumentTypeError(f"padding must be 'same', 'valid' or integers, got {padding!r}")
    return padding


def _validate(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    padding_name: str | None,
    sizes: bool,
) -> ConvCall:
    window = make_window(kernel_of(weight), stride, 0 if padding_name else padding, dilation)
    if padding_name == "same":
        if window.stride != (1, 1):
            raise RuntimeError(f"padding='same' needs stride 1, got stride {window.stride}")
        (kh, kw), _, _, (dh, dw) = window
        window = Window((kh, kw), (1, 1), (dh * (kh - 1) // 2, dw * (kw - 1) // 2), (dh, dw))
        if input.dim() == 4:  # only the padded shape matters here
            extra_rows, extra_columns = _odd_padding(window)
            images, channels, height, width = input.shape
            shape = (images, channels, height + extra_rows, width + extra_columns)
            input = input.new_empty(()).expand(shape)
    return conv_call(input, offset, weight, bias, mask, window, sizes)


def _odd_padding(window: Window) -> tuple[int, int]:
    (kh, kw), _, _, (dh, dw) = window
    return dh * (kh - 1) % 2, dw * (kw - 1) % 2


def _pad_far_sides(input: Tensor, window: Window) -> Tensor:
    """Like ``conv2d``, an even kernel gets its odd pixel of padding at the bottom and right."""
    rows, columns = _odd_padding(window)
    return torch.nn.functional.pad(input, (0, columns, 0, rows)) if rows or columns else input
