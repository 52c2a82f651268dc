"""The aggregation as ordinary PyTorch, and the layouts that the portable back end shares."""

import torch
from torch import Tensor

from deform_compat.core.arguments import Sizes
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators import gather
from deform_compat.operators.aggregate.call import AggregateCall, whole_scale
from deform_compat.operators.misfit import nan_unless_sizes_fit
from deform_compat.operators.table import Axis, Samples
from deform_compat.operators.window import steps


def decomposition(call: AggregateCall) -> Tensor:
    groups, taps = call.groups, call.taps

    def flat(tensor: Tensor) -> Tensor:
        return tensor.expand(*[-1] * (tensor.dim() - 2), groups, taps).flatten(-2)

    def by_group(corners: list[Tensor]) -> Tensor:
        images, rows, columns, _ = call.output_shape
        return torch.cat([t.reshape(images, rows * columns, groups, taps) for t in corners], dim=3)

    axes = [Axis(flat(start), by.flatten(3)) for start, by in axes_of(call, (0, 0), torch.int64)]
    group = flat(torch.arange(groups, device=call.input.device).unsqueeze(1))
    table, rows, corners = gather.locate(call.input, axes, group, groups, call.zero_edge)
    weights = gather.scaled(corners, call.mask.to(table.dtype), by_group)
    output = gather.weighted_sums(table, by_group(rows), weights)
    output = nan_unless_sizes_fit(output.reshape(call.output_shape), call)
    return output.to(call.input.dtype)


def axes_of(call: AggregateCall, origin: Sizes, dtype: torch.dtype) -> list[Axis]:
    """y and x. Offsets are [N, Ho, Wo, groups, taps], and starts are integers of ``dtype``."""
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
    scale, whole = call.offset_scale, whole_scale(call)
    axes = []
    for base, tap, pairs in (
        (base_y, tap_y, offset[..., 1::2]),
        (base_x, tap_x, offset[..., 0::2]),
    ):
        moved = pairs.reshape(shape) if whole else pairs.reshape(shape) + tap.to(offset.dtype)
        axes.append(Axis(base + tap * whole, moved if scale == 1 else moved * scale))
    return axes


def image_of(input: Tensor, groups: int) -> Tensor:
    """A view as [N, groups, H, W, D]."""
    images, height, width, channels = input.shape
    return input.reshape(images, height, width, groups, channels // groups).permute(0, 3, 1, 2, 4)


def samples_of(
    call: AggregateCall, origin: Sizes = (0, 0), index: torch.dtype = torch.int64
) -> Samples:
    """As [N, Ho, Wo, groups, taps], so that those to be summed are adjacent."""
    y, x = axes_of(call, origin, index)
    images, mask = call.offset.shape[0], call.mask.to(working_dtype(call.input.dtype))
    plane = torch.arange(images * call.groups, device=mask.device, dtype=index)
    shape = (images, *call.output_size, call.groups, call.taps)
    return Samples(y, x, mask.reshape(shape), plane.reshape(-1, 1, 1, call.groups, 1))
