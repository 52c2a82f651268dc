"""Where a call samples, in pixel coordinates of float32 or better."""

from __future__ import annotations

import torch
from torch import Tensor

from deform_compat.core.calls import AggregateCall, ConvCall, Pair, Window, working_dtype


def _window_starts(window: Window, axis: int, first: int, count: int, like: Tensor) -> Tensor:
    pixels = torch.arange(count, device=like.device).to(like.dtype)
    return pixels * window.stride[axis] + (first * window.stride[axis] - window.padding[axis])


def _steps(count: int, step: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device).to(like.dtype) * step


def conv_positions(call: ConvCall, origin: Pair = (0, 0)) -> tuple[Tensor, Tensor]:
    """y and x as [N, offset_groups, taps, Ho, Wo].

    ``origin`` is the first output pixel, for a call that was cut out of a larger one.
    """
    window, (rows, columns) = call.window, call.output_size
    offset = call.offset.to(working_dtype(call.input.dtype))
    kh, kw = window.kernel
    tap_y = _steps(kh, window.dilation[0], offset)[:, None].expand(kh, kw).reshape(-1, 1, 1)
    tap_x = _steps(kw, window.dilation[1], offset)[None, :].expand(kh, kw).reshape(-1, 1, 1)
    base_y = tap_y + _window_starts(window, 0, origin[0], rows, offset)[:, None]
    base_x = tap_x + _window_starts(window, 1, origin[1], columns, offset)
    shape = (offset.shape[0], call.offset_groups, call.taps, rows, columns)
    return offset[:, 0::2].reshape(shape) + base_y, offset[:, 1::2].reshape(shape) + base_x


def aggregate_positions(call: AggregateCall, origin: Pair = (0, 0)) -> tuple[Tensor, Tensor]:
    """y and x as [N, Ho, Wo, groups, taps]."""
    window, (rows, columns) = call.window, call.output_size
    offset = call.offset.to(working_dtype(call.input.dtype))
    (kh, kw), (dh, dw) = window.kernel, window.dilation
    center_y, center_x = dh * (kh - 1) // 2, dw * (kw - 1) // 2
    tap_y = (_steps(kh, dh, offset) - center_y)[None, :].expand(kw, kh).reshape(-1)
    tap_x = (_steps(kw, dw, offset) - center_x)[:, None].expand(kw, kh).reshape(-1)
    if call.remove_center:
        center = kw // 2 * kh + kh // 2
        tap_y = torch.cat([tap_y[:center], tap_y[center + 1 :]])
        tap_x = torch.cat([tap_x[:center], tap_x[center + 1 :]])
    base_y = (_window_starts(window, 0, origin[0], rows, offset) + center_y).reshape(-1, 1, 1, 1)
    base_x = (_window_starts(window, 1, origin[1], columns, offset) + center_x).reshape(-1, 1, 1)
    shape = (offset.shape[0], rows, columns, call.groups, call.taps)
    return (
        (offset[..., 1::2].reshape(shape) + tap_y) * call.offset_scale + base_y,
        (offset[..., 0::2].reshape(shape) + tap_x) * call.offset_scale + base_x,
    )


def on_lower_edge(call: ConvCall) -> Tensor:
    """In the offset's shape: True for both axes of a sample with a coordinate of exactly -1."""
    y, x = conv_positions(call)
    return ((y == -1) | (x == -1)).flatten(1, 2).repeat_interleave(2, dim=1)
