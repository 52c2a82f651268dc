"""The aggregation as ordinary PyTorch, and the layouts that the portable back end shares."""

import torch
from torch import Tensor

from deform_compat.core.arguments import Pair
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators.aggregate.call import AggregateCall
from deform_compat.operators.table import Axis, Samples, read_in_parts
from deform_compat.operators.window import steps


def plain_form(call: AggregateCall) -> Tensor:
    axes = []
    for center, tap, offset in _terms(call, (0, 0), torch.int64):
        tap, offset = tap.unsqueeze(1), offset.transpose(3, 4)
        if call.offset_scale == 1:
            axes.append(Axis(center + tap, offset))
        else:
            axes.append(Axis(center, (offset + tap.to(offset.dtype)) * call.offset_scale))
    mask, plane = (part.transpose(3, 4) for part in _mask_and_plane(call, torch.int64))
    image = image_of(call.input, call.groups)
    total, *rest = (
        _sum_of_taps(part, call)
        for part in read_in_parts(image, axes[0], axes[1], mask, plane, call.zero_edge)
    )
    for part in rest:
        total = total + part
    return total.to(call.input.dtype).contiguous()


def _sum_of_taps(shares: Tensor, call: AggregateCall) -> Tensor:
    count = shares.shape[3] // call.groups
    return shares.reshape(*shares.shape[:3], count, call.input.shape[3]).sum(dim=3)


def positions(call: AggregateCall, origin: Pair = (0, 0)) -> tuple[Tensor, Tensor]:
    """y and x as [N, Ho, Wo, groups, taps]."""
    y, x = (
        (offset + tap) * call.offset_scale + center
        for center, tap, offset in _terms(call, origin, working_dtype(call.input.dtype))
    )
    return y, x


def _terms(
    call: AggregateCall, origin: Pair, dtype: torch.dtype
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For y and x: the windows' centres and the taps' distances in ``dtype``, and the offsets."""
    window, (rows, columns) = call.window, call.output_size
    offset = call.offset.to(working_dtype(call.input.dtype))
    (kh, kw), (dh, dw), kind = window.kernel, window.dilation, (dtype, offset.device)
    center_y, center_x = dh * (kh - 1) // 2, dw * (kw - 1) // 2
    tap_y = (steps(kh, dh, *kind) - center_y)[None, :].expand(kw, kh).reshape(-1)
    tap_x = (steps(kw, dw, *kind) - center_x)[:, None].expand(kw, kh).reshape(-1)
    if call.remove_center:
        center = kw // 2 * kh + kh // 2
        tap_y = torch.cat([tap_y[:center], tap_y[center + 1 :]])
        tap_x = torch.cat([tap_x[:center], tap_x[center + 1 :]])
    base_y = (window.starts(0, origin[0], rows, *kind) + center_y).reshape(-1, 1, 1, 1)
    base_x = (window.starts(1, origin[1], columns, *kind) + center_x).reshape(-1, 1, 1)
    shape = (offset.shape[0], rows, columns, call.groups, call.taps)
    return [
        (base_y, tap_y, offset[..., 1::2].reshape(shape)),
        (base_x, tap_x, offset[..., 0::2].reshape(shape)),
    ]


def image_of(input: Tensor, groups: int) -> Tensor:
    """A view as [N, groups, H, W, D]."""
    images, height, width, channels = input.shape
    return input.reshape(images, height, width, groups, channels // groups).permute(0, 3, 1, 2, 4)


def samples_of(
    call: AggregateCall, origin: Pair = (0, 0), index: torch.dtype = torch.int64
) -> Samples:
    """As [N, Ho, Wo, groups, taps], so that those to be summed are adjacent."""
    return Samples(*positions(call, origin), *_mask_and_plane(call, index))


def _mask_and_plane(call: AggregateCall, index: torch.dtype) -> tuple[Tensor, Tensor]:
    images, mask = call.offset.shape[0], call.mask.to(working_dtype(call.input.dtype))
    plane = torch.arange(images * call.groups, device=mask.device, dtype=index)
    shape = (images, *call.output_size, call.groups, call.taps)
    return mask.reshape(shape), plane.reshape(-1, 1, 1, call.groups, 1)
