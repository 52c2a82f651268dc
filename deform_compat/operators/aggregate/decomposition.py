"""The aggregation as ordinary PyTorch, in steps that the portable back end shares."""

import torch
from torch import Tensor

from deform_compat.core.arguments import Sizes
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators import gather
from deform_compat.operators.aggregate.call import AggregateCall, whole_scale
from deform_compat.operators.gather import Axis, Located
from deform_compat.operators.misfit import nan_unless_sizes_fit
from deform_compat.operators.safe_gradients import with_safe_gradients
from deform_compat.operators.window import steps


def decomposition(call: AggregateCall) -> Tensor:
    call = with_safe_gradients(call, ("input", "offset", "mask"))
    images, rows, columns, _ = call.output_shape
    shape = (images, rows * columns, call.groups, call.taps)
    table = gather.table_of(call.input, call.groups)
    found = locate(table, call, (0, 0))
    output = found.sums(table, lambda corners: torch.cat([t.reshape(shape) for t in corners], 3))
    return nan_unless_sizes_fit(output.reshape(call.output_shape), call).to(call.input.dtype)


def locate(table: Tensor, call: AggregateCall, origin: Sizes) -> Located:
    """In the mask's layout."""

    def flat(tensor: Tensor) -> Tensor:
        return tensor.expand(*[-1] * (tensor.dim() - 2), call.groups, call.taps).flatten(-2)

    axes = [Axis(flat(start), by.flatten(3)) for start, by in axes_of(call, origin)]
    group = flat(torch.arange(call.groups, device=table.device).unsqueeze(1))
    return gather.locate(table, call, axes, group, call.groups, zero_edge=True)


def axes_of(call: AggregateCall, origin: Sizes = (0, 0)) -> list[Axis]:
    """y and x. Offsets are [N, Ho, Wo, groups, taps]."""
    window, (rows, columns) = call.window, call.output_size
    offset = call.offset.to(working_dtype(call.input.dtype))
    (kh, kw), (dh, dw), device = window.kernel, window.dilation, offset.device
    center_y, center_x = dh * (kh - 1) // 2, dw * (kw - 1) // 2
    tap_y = (steps(kh, dh, device) - center_y)[None, :].expand(kw, kh).reshape(-1)
    tap_x = (steps(kw, dw, device) - center_x)[:, None].expand(kw, kh).reshape(-1)
    if call.remove_center:
        center = kw // 2 * kh + kh // 2
        tap_y = torch.cat([tap_y[:center], tap_y[center + 1 :]])
        tap_x = torch.cat([tap_x[:center], tap_x[center + 1 :]])
    base_y = (window.starts(0, origin[0], rows, device) + center_y).reshape(-1, 1, 1, 1)
    base_x = (window.starts(1, origin[1], columns, device) + center_x).reshape(-1, 1, 1)
    shape = (offset.shape[0], rows, columns, call.groups, call.taps)
    scale, whole = call.offset_scale, whole_scale(call)
    axes = []
    for base, tap, first in ((base_y, tap_y, 1), (base_x, tap_x, 0)):
        given = offset[..., first::2].reshape(shape)
        moved = given if whole else given + tap.to(offset.dtype)
        axes.append(Axis(base + tap * whole, moved if scale == 1 else moved * scale))
    return axes
