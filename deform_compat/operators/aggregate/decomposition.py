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

    def by_output(samples: Tensor) -> Tensor:
        # With another tensor's sizes, torch.export would assume that neither side is 1.
        images, rows, columns, _ = samples.shape
        return samples.reshape(images, rows * columns, call.groups, call.taps)

    def join(corners: list[Tensor]) -> Tensor:
        return torch.cat([by_output(corner) for corner in corners], dim=3)

    table = gather.table_of(call.input, call.groups)
    samples = locate(table, call, origin=(0, 0))
    output = samples.sums(table, join).reshape(call.output_shape)
    return nan_unless_sizes_fit(output, call, call.window).to(call.input.dtype)


def locate(table: Tensor, call: AggregateCall, origin: Sizes) -> Located:
    """The samples in the mask's layout, [N, Ho, Wo, groups * taps]."""

    def for_each_sample(tensor: Tensor) -> Tensor:
        """Broadcasts the last two axes to [groups, taps], and joins them."""
        unchanged = [-1] * (tensor.dim() - 2)
        return tensor.expand(*unchanged, call.groups, call.taps).flatten(-2)

    axes = [
        Axis(for_each_sample(axis.start), axis.offset.flatten(3)) for axis in axes_of(call, origin)
    ]
    group = for_each_sample(torch.arange(call.groups, device=table.device).unsqueeze(1))
    return gather.locate(
        table, call.image_size, axes, group, call.groups, call.mask, zero_edge=True
    )


def axes_of(call: AggregateCall, origin: Sizes = (0, 0)) -> list[Axis]:
    """The samples' y and x. The offsets are [N, Ho, Wo, groups, taps].

    A sample lies at ``window's centre + offset_scale * (tap + offset)``. ``origin`` is the first
    output pixel, for a call that was cut out of a larger one.
    """
    window = call.window
    first_row, first_column = origin
    rows, columns = call.output_size
    offset = call.offset.to(working_dtype(call.input.dtype))
    device = offset.device
    to_center_y, to_center_x = _to_center(call)
    taps_y, taps_x = _taps(call, device)
    centers_y = (window.starts(0, first_row, rows, device) + to_center_y).reshape(-1, 1, 1, 1)
    centers_x = (window.starts(1, first_column, columns, device) + to_center_x).reshape(-1, 1, 1)
    shape = (offset.shape[0], rows, columns, call.groups, call.taps)
    y = _axis(call, centers_y, taps_y, offset[..., 1::2].reshape(shape))
    x = _axis(call, centers_x, taps_x, offset[..., 0::2].reshape(shape))
    return [y, x]


def _to_center(call: AggregateCall) -> Sizes:
    """How far a window's centre lies from its first tap, along y and x."""
    return tuple(span // 2 for span in call.window.spans())


def _taps(call: AggregateCall, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each tap's y and x from the window's centre, as [taps]. They run down each column in turn."""
    height, width = call.window.kernel
    dilation_y, dilation_x = call.window.dilation
    to_center_y, to_center_x = _to_center(call)
    y = (steps(height, dilation_y, device) - to_center_y)[None, :].expand(width, height).reshape(-1)
    x = (steps(width, dilation_x, device) - to_center_x)[:, None].expand(width, height).reshape(-1)
    if call.remove_center:
        center = width // 2 * height + height // 2
        y = torch.cat([y[:center], y[center + 1 :]])
        x = torch.cat([x[:center], x[center + 1 :]])
    return y, x


def _axis(call: AggregateCall, centers: Tensor, taps: Tensor, offset: Tensor) -> Axis:
    """With a whole-number scale the taps join the integer term, where nothing is rounded."""
    scale_of_integers = whole_scale(call)
    if scale_of_integers == 0:
        offset = offset + taps.to(offset.dtype)
    start = centers + taps * scale_of_integers
    if call.offset_scale != 1:
        offset = offset * call.offset_scale
    return Axis(start, offset)
