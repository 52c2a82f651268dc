"""The convolution as ordinary PyTorch, and the layouts that the portable back end shares."""

from __future__ import annotations

import functools
import operator

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import Sizes
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import untraced
from deform_compat.operators import gather
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.misfit import nan_unless_sizes_fit
from deform_compat.operators.table import Axis, Samples
from deform_compat.operators.window import steps

_THIN = 16  # channels in an offset group, too few for a product of their own


def decomposition(call: ConvCall) -> Tensor:
    groups, rank = call.offset_groups, len(call.window.kernel)

    def in_each_group(tensor: Tensor) -> Tensor:
        return tensor.expand(groups, call.taps, *[-1] * rank).flatten(0, 1)

    def stacked(corners: list[Tensor]) -> Tensor:
        """As [N, groups, taps, corners, pixels]."""
        shape = (call.offset.shape[0], groups, call.taps)
        return torch.stack([t.reshape(*shape, pixels) for t in corners], dim=3)

    images, channels, *size = call.output_shape
    pixels = functools.reduce(operator.mul, size)
    axes = [
        Axis(in_each_group(a.start[None]), a.offset)
        for a in axes_of(call, (0,) * rank, torch.int64)
    ]
    group = in_each_group(
        torch.arange(groups, device=call.input.device).reshape(-1, *[1] * (rank + 1))
    )
    image = call.input.permute(0, *range(2, rank + 2), 1)
    table, *corners = gather.locate(image, axes, group, groups, call.zero_edge)
    rows, weights = map(stacked, corners)
    if call.mask is not None:  # after the stack, for the reason in gather.scaled
        weights = weights * stacked([call.mask.to(table.dtype)])
    if groups > 1:
        rows, weights = rows.transpose(1, 2), weights.transpose(1, 2)
    columns = _columns(table, rows.flatten(1, 2), weights.flatten(1, 2))
    weight = weight_matrices(call, columns.dtype)
    output = torch.bmm(weight, column_matrices(columns, call).transpose(1, 2))
    output = output.reshape(channels, images, *size).transpose(0, 1)
    if call.bias is not None:
        output = output + call.bias.to(output.dtype).reshape(-1, *[1] * rank)
    output = nan_unless_sizes_fit(output, call).to(call.input.dtype)
    # contiguous() would ask whether the batch is 1, and an exported graph would keep the answer.
    return output.clone(memory_format=torch.contiguous_format)


def _columns(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """From [N, taps * groups, corners, pixels] twice. Runtimes transpose only matrices well."""
    images, samples, corners, pixels = rows.shape
    with untraced():
        is_thin = int(table.shape[1]) <= _THIN
    if is_thin:
        rows, weights = (t.flatten(2).transpose(1, 2) for t in (rows, weights))
        shares = functional.embedding(rows, table) * weights.unsqueeze(3)
        return shares.reshape(images, corners, pixels * samples * table.shape[1]).sum(1)
    rows, weights = (
        t.flatten(1, 2).transpose(1, 2).reshape(images, pixels, samples, corners)
        for t in (rows, weights)
    )
    return gather.weighted_sums(table, rows, weights)


def axes_of(call: ConvCall, origin: Sizes, dtype: torch.dtype) -> list[Axis]:
    """Offsets as [N, offset_groups * taps, Ho, Wo], and starts in ``dtype`` for [taps, Ho, Wo].

    ``origin`` is the first output pixel, for a call that was cut out of a larger one.
    """
    window, rank = call.window, len(call.window.kernel)
    offset, axes = call.offset.to(working_dtype(call.input.dtype)), []
    for axis, (side, count) in enumerate(zip(window.kernel, call.output_size)):
        line = (-1, *[1] * (rank - 1 - axis))
        taps = steps(side, window.dilation[axis], dtype, offset.device).reshape(line)
        starts = window.starts(axis, origin[axis], count, dtype, offset.device).reshape(line)
        taps = taps.expand(window.kernel).reshape(-1, *[1] * rank)
        axes.append(Axis(taps + starts, offset[:, axis::rank]))
    return axes


def on_lower_edge(call: ConvCall) -> Tensor:
    """In the offset's shape: True for both axes of a sample with a coordinate of exactly -1."""
    y, x = (
        start + offset.unflatten(1, (call.offset_groups, call.taps))
        for start, offset in axes_of(call, (0, 0), torch.int32)
    )
    return torch.logical_or(y == -1, x == -1).flatten(1, 2).repeat_interleave(2, dim=1)


def image_of(input: Tensor, groups: int) -> Tensor:
    """A view as [N, groups, H, W, D]."""
    images, channels, height, width = input.shape
    return input.reshape(images, groups, channels // groups, height, width).permute(0, 1, 3, 4, 2)


def samples_of(call: ConvCall, origin: Sizes = (0, 0), index: torch.dtype = torch.int64) -> Samples:
    """As [N, Ho, Wo, taps, groups], so that a pixel's values are [taps, C]."""
    images, groups, dtype = (
        call.offset.shape[0],
        call.offset_groups,
        working_dtype(call.input.dtype),
    )

    def pixels_first(maps: Tensor) -> Tensor:
        maps = maps.to(dtype).reshape(images, groups, call.taps, *call.output_size)
        return maps.permute(0, 3, 4, 2, 1).contiguous()

    y, x = (
        Axis(start.permute(1, 2, 0).unsqueeze(3), pixels_first(offset))
        for start, offset in axes_of(call, origin, index)
    )
    plane = torch.arange(images * groups, device=call.offset.device, dtype=index)
    mask = None if call.mask is None else pixels_first(call.mask)
    return Samples(y, x, mask, plane.reshape(-1, 1, 1, 1, groups))


def weight_matrices(call: ConvCall, dtype: torch.dtype) -> Tensor:
    """[groups, O / groups, taps * C / groups]."""
    outputs, channels = call.weight.shape[:2]
    weight = call.weight.to(dtype).flatten(2).transpose(1, 2)
    return weight.reshape(call.groups, outputs // call.groups, call.taps * channels)


def column_matrices(columns: Tensor, call: ConvCall) -> Tensor:
    """Sampled values in the order [pixels, taps, C], to [groups, pixels, taps * C / groups]."""
    channels = call.weight.shape[1]
    if call.groups == 1:
        return columns.reshape(1, -1, call.taps * channels)
    columns = columns.reshape(-1, call.taps, call.groups, channels).permute(2, 0, 1, 3)
    return columns.flatten(2)
