"""The convolution as ordinary PyTorch, in steps that the portable back end shares.

The samples' values are gathered into *columns*, as in im2col, and the weight multiplies those.
Ho and Wo stand for 1 to 3 axes.
"""

import functools
import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import Sizes
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import untraced
from deform_compat.operators import gather
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.gather import Axis, Located
from deform_compat.operators.misfit import nan_unless_sizes_fit
from deform_compat.operators.safe_gradients import with_safe_gradients
from deform_compat.operators.window import steps

# An offset group with no more channels than this is too thin for a matrix product to pay.
_MOST_THIN_CHANNELS = 16


def decomposition(call: ConvCall) -> Tensor:
    # The gradients of the offset and the mask have their pixels last anyway.
    call = with_safe_gradients(call, ("input",))
    channels = call.weight.shape[0]
    images, _, *size = call.offset.shape  # The columns have these sizes, and not the input's batch.
    columns = _sampled_columns(call)
    weight = weight_matrices(call).to(columns.dtype)
    output = torch.bmm(weight, column_matrices(columns, call).transpose(1, 2))
    output = output.reshape(channels, images, *size).transpose(0, 1)
    if call.bias is not None:
        pixel_axes = [1] * len(size)
        output = output + call.bias.to(output.dtype).reshape(-1, *pixel_axes)
    output = nan_unless_sizes_fit(output, call, call.window).to(call.input.dtype)
    # contiguous() would ask whether the batch is 1, and an exported graph would keep the answer.
    return output.clone(memory_format=torch.contiguous_format)


def _sampled_columns(call: ConvCall) -> Tensor:
    """The samples' values times their mask, in the order [N, pixels, taps, C]."""

    def by_tap(samples: Tensor) -> Tensor:
        # With another tensor's sizes, torch.export would assume that no side is 1.
        images, _, *size = samples.shape
        # math.prod would begin with a product by 1, which torch.jit.trace would record.
        pixels = functools.reduce(operator.mul, size)
        return samples.reshape(images, call.offset_groups, call.taps, pixels)

    def stacked(corners: list[Tensor]) -> Tensor:
        """As [N, offset_groups, taps, corners, pixels]."""
        return torch.stack([by_tap(corner) for corner in corners], dim=3)

    table = table_of(call)
    origin = (0,) * len(call.window.kernel)
    samples = locate(table, call, origin, call.zero_edge)
    rows = stacked(samples.rows)
    weights = stacked(samples.weights())
    if samples.valueless is not None:
        # A weight of zero would still let a NaN in. So those samples read a finite copy of the
        # table, which follows the real one.
        rows = rows + stacked([samples.valueless]).to(rows.dtype) * table.shape[0]
        table = torch.cat([table, table.nan_to_num(0.0, 0.0, 0.0)])
    if samples.scale is not None:  # Located.sums says why the scale comes last.
        weights = weights * stacked([samples.scale])
    if call.offset_groups > 1:  # The groups go after the taps, next to their channels.
        rows = rows.transpose(1, 2)
        weights = weights.transpose(1, 2)
    return _blend_corners(table, rows.flatten(1, 2), weights.flatten(1, 2))


def _blend_corners(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """From rows and weights as [N, samples, corners, pixels], to [N, pixels, samples, D] in order.

    Axes are joined before each transpose, since runtimes transpose only matrices well.
    """
    images, samples, corners, pixels = rows.shape
    with untraced():
        is_thin = int(table.shape[1]) <= _MOST_THIN_CHANNELS
    if is_thin:
        rows = rows.flatten(2).transpose(1, 2)  # [N, corners * pixels, samples]
        weights = weights.flatten(2).transpose(1, 2)
        shares = functional.embedding(rows, table) * weights.unsqueeze(3)
        return shares.reshape(images, corners, pixels * samples * table.shape[1]).sum(1)
    corners_last = (images, pixels, samples, corners)
    rows = rows.flatten(1, 2).transpose(1, 2).reshape(corners_last)
    weights = weights.flatten(1, 2).transpose(1, 2).reshape(corners_last)
    return gather.weighted_sums(table, rows, weights)


def table_of(call: ConvCall) -> Tensor:
    channels_last = call.input.permute(0, *range(2, call.input.dim()), 1)
    return gather.table_of(channels_last, call.offset_groups)


def _unchanged(maps: Tensor) -> Tensor:
    return maps


def locate(
    table: Tensor,
    call: ConvCall,
    origin: Sizes,
    zero_edge: bool,
    layout: Callable[[Tensor], Tensor] = _unchanged,
) -> Located:
    """The samples as [N, offset_groups * taps, Ho, Wo], or in what ``layout`` makes of that."""
    groups = call.offset_groups
    rank = len(origin)

    def for_each_sample(tensor: Tensor) -> Tensor:
        """Broadcasts the first two axes to [groups, taps], and lays the result out like a mask."""
        unchanged = [-1] * rank
        return layout(tensor.expand(groups, call.taps, *unchanged).flatten(0, 1)[None])

    axes = [
        Axis(for_each_sample(axis.start[None]), layout(axis.offset))
        for axis in axes_of(call, origin)
    ]
    pixel_axes = [1] * rank
    group = torch.arange(groups, device=table.device).reshape(-1, 1, *pixel_axes)
    mask = None if call.mask is None else layout(call.mask)
    group = for_each_sample(group)
    return gather.locate(table, call.image_size, axes, group, groups, mask, zero_edge)


def axes_of(call: ConvCall, origin: Sizes) -> list[Axis]:
    """The samples' coordinates, such as y and x.

    The offsets are [N, offset_groups * taps, Ho, Wo], and the starts broadcast to [taps, Ho, Wo].
    ``origin`` is the first output pixel, for a call that was cut out of a larger one.
    """
    window = call.window
    rank = len(window.kernel)
    offset = call.offset.to(working_dtype(call.input.dtype))
    device = offset.device
    pixel_axes = [1] * rank
    axes = []
    for axis, outputs in enumerate(call.output_size):
        later_axes = [1] * (rank - 1 - axis)
        taps = steps(window.kernel[axis], window.dilation[axis], device).reshape(-1, *later_axes)
        starts = window.starts(axis, origin[axis], outputs, device).reshape(-1, *later_axes)
        taps = taps.expand(window.kernel).reshape(-1, *pixel_axes)
        axes.append(Axis(taps + starts, offset[:, axis::rank]))
    return axes


def on_lower_edge(call: ConvCall) -> Tensor:
    """In a 2-D offset's shape: True for both axes of a sample with a coordinate of exactly -1."""
    by_group = (call.offset_groups, call.taps)
    is_y_on_edge, is_x_on_edge = [
        axis.start + axis.offset.unflatten(1, by_group) == -1 for axis in axes_of(call, (0, 0))
    ]
    return torch.logical_or(is_y_on_edge, is_x_on_edge).flatten(1, 2).repeat_interleave(2, dim=1)


def weight_matrices(call: ConvCall) -> Tensor:
    """The weight as [groups, O / groups, taps * C / groups]."""
    out_channels = call.weight.shape[0]
    group_channels = call.weight.shape[1]
    weight = call.weight.flatten(2).transpose(1, 2)
    return weight.reshape(call.groups, out_channels // call.groups, call.taps * group_channels)


def column_matrices(columns: Tensor, call: ConvCall) -> Tensor:
    """From values in the order [pixels, taps, C], to [groups, pixels, taps * C / groups]."""
    group_channels = call.weight.shape[1]
    if call.groups == 1:
        return columns.reshape(1, -1, call.taps * group_channels)
    by_group = columns.reshape(-1, call.taps, call.groups, group_channels).permute(2, 0, 1, 3)
    return by_group.flatten(2)
