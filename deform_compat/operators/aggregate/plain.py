"""The aggregation as ordinary PyTorch, and the layouts that the portable back end shares."""

import torch
from torch import Tensor

from deform_compat.core.arguments import Pair
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators.aggregate.call import AggregateCall
from deform_compat.operators.table import Samples, read_all
from deform_compat.operators.window import steps


def plain_form(call: AggregateCall) -> Tensor:
    taps_first = Samples(*[part.transpose(3, 4) for part in samples_of(call) if part is not None])
    values = read_all(image_of(call.input, call.groups), taps_first, call.zero_edge)
    values = values.reshape(*values.shape[:3], call.taps, call.input.shape[3])
    return values.sum(dim=3).to(call.input.dtype).contiguous()


def positions(call: AggregateCall, origin: Pair = (0, 0)) -> tuple[Tensor, Tensor]:
    """y and x as [N, Ho, Wo, groups, taps]."""
    window, (rows, columns) = call.window, call.output_size
    offset = call.offset.to(working_dtype(call.input.dtype))
    (kh, kw), (dh, dw) = window.kernel, window.dilation
    center_y, center_x = dh * (kh - 1) // 2, dw * (kw - 1) // 2
    tap_y = (steps(kh, dh, offset) - center_y)[None, :].expand(kw, kh).reshape(-1)
    tap_x = (steps(kw, dw, offset) - center_x)[:, None].expand(kw, kh).reshape(-1)
    if call.remove_center:
        center = kw // 2 * kh + kh // 2
        tap_y = torch.cat([tap_y[:center], tap_y[center + 1 :]])
        tap_x = torch.cat([tap_x[:center], tap_x[center + 1 :]])
    base_y = (window.starts(0, origin[0], rows, offset) + center_y).reshape(-1, 1, 1, 1)
    base_x = (window.starts(1, origin[1], columns, offset) + center_x).reshape(-1, 1, 1)
    shape = (offset.shape[0], rows, columns, call.groups, call.taps)
    return (
        (offset[..., 1::2].reshape(shape) + tap_y) * call.offset_scale + base_y,
        (offset[..., 0::2].reshape(shape) + tap_x) * call.offset_scale + base_x,
    )


def image_of(input: Tensor, groups: int) -> Tensor:
    """A view as [N, groups, H, W, D]."""
    images, height, width, channels = input.shape
    return input.reshape(images, height, width, groups, channels // groups).permute(0, 3, 1, 2, 4)


def samples_of(
    call: AggregateCall, origin: Pair = (0, 0), index: torch.dtype = torch.int64
) -> Samples:
    """As [N, Ho, Wo, groups, taps], so that those to be summed are adjacent."""
    y, x = positions(call, origin)
    plane = torch.arange(y.shape[0] * call.groups, device=y.device, dtype=index)
    mask = call.mask.to(y.dtype).reshape(y.shape)
    return Samples(y, x, mask, plane.reshape(-1, 1, 1, call.groups, 1))
