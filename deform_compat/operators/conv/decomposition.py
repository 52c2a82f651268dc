"""The convolution as ordinary PyTorch, in steps that the portable back end shares."""

import functools
import operator
from typing import Any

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

_THIN = 16  # channels in an offset group, too few for a product of their own


def decomposition(call: ConvCall) -> Tensor:
    call = with_safe_gradients(call, ("input",))  # the others' have their pixels last
    (images, channels, *size), groups = call.output_shape, call.offset_groups
    shape = (images, groups, call.taps, functools.reduce(operator.mul, size))

    def stacked(corners: list[Tensor]) -> Tensor:
        return torch.stack([corner.reshape(shape) for corner in corners], dim=3)

    table = table_of(call)
    found = locate(table, call, (0,) * len(size), call.zero_edge)
    rows, weights = stacked(found.rows), stacked(found.weights())
    if found.valueless is not None:  # they read a finite copy, or their zero would let a NaN in
        rows = rows + stacked([found.valueless]).to(rows.dtype) * table.shape[0]
        table = torch.cat([table, table.nan_to_num(0.0, 0.0, 0.0)])
    if found.scale is not None:  # last, for the reason in Located.sums
        weights = weights * stacked([found.scale])
    if groups > 1:
        rows, weights = rows.transpose(1, 2), weights.transpose(1, 2)
    columns = _columns(table, rows.flatten(1, 2), weights.flatten(1, 2))
    weight = weight_matrices(call).to(columns.dtype)
    output = torch.bmm(weight, column_matrices(columns, call).transpose(1, 2))
    output = output.reshape(channels, images, *size).transpose(0, 1)
    if call.bias is not None:
        output = output + call.bias.to(output.dtype).reshape(-1, *[1] * len(size))
    output = nan_unless_sizes_fit(output, call).to(call.input.dtype)
    # contiguous() would ask whether the batch is 1, and an exported graph would keep the answer.
    return output.clone(memory_format=torch.contiguous_format)


def table_of(call: ConvCall) -> Tensor:
    image = call.input.permute(0, *range(2, call.input.dim()), 1)
    return gather.table_of(image, call.offset_groups)


def locate(
    table: Tensor, call: ConvCall, origin: Sizes, zero_edge: bool, layout: Any = lambda maps: maps
) -> Located:
    """In the mask's layout, or what ``layout`` makes of that."""
    groups, rank = call.offset_groups, len(origin)

    def in_each_group(tensor: Tensor) -> Tensor:
        return layout(tensor.expand(groups, call.taps, *[-1] * rank).flatten(0, 1)[None])  # type: ignore[no-any-return]

    axes = [Axis(in_each_group(start[None]), layout(by)) for start, by in axes_of(call, origin)]
    group = torch.arange(groups, device=table.device).reshape(-1, *[1] * (rank + 1))
    call = call if call.mask is None else call._replace(mask=layout(call.mask))
    return gather.locate(table, call, axes, in_each_group(group), groups, zero_edge)


def _columns(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """From [N, taps * groups, corners, pixels] twice. Runtimes transpose only matrices well."""
    images, samples, corners, pixels = rows.shape
    with untraced():
        is_thin = int(table.shape[1]) <= _THIN
    if is_thin:
        rows, weights = (t.flatten(2).transpose(1, 2) for t in (rows, weights))
        shares = functional.embedding(rows, table) * weights.unsqueeze(3)
        return shares.reshape(images, corners, pixels * samples * table.shape[1]).sum(1)
    shape = (images, pixels, samples, corners)
    rows, weights = (t.flatten(1, 2).transpose(1, 2).reshape(shape) for t in (rows, weights))
    return gather.weighted_sums(table, rows, weights)


def axes_of(call: ConvCall, origin: Sizes) -> list[Axis]:
    """Offsets as [N, offset_groups * taps, Ho, Wo], and starts for [taps, Ho, Wo].

    ``origin`` is the first output pixel, for a call that was cut out of a larger one.
    """
    window, rank = call.window, len(call.window.kernel)
    offset, axes = call.offset.to(working_dtype(call.input.dtype)), []
    for axis, (side, count) in enumerate(zip(window.kernel, call.output_size)):
        line = (-1, *[1] * (rank - 1 - axis))
        taps = steps(side, window.dilation[axis], offset.device).reshape(line)
        starts = window.starts(axis, origin[axis], count, offset.device).reshape(line)
        taps = taps.expand(window.kernel).reshape(-1, *[1] * rank)
        axes.append(Axis(taps + starts, offset[:, axis::rank]))
    return axes


def on_lower_edge(call: ConvCall) -> Tensor:
    """In the offset's shape: True for both axes of a sample with a coordinate of exactly -1."""
    shape = (call.offset_groups, call.taps)
    y, x = (start + by.unflatten(1, shape) == -1 for start, by in axes_of(call, (0, 0)))
    return torch.logical_or(y, x).flatten(1, 2).repeat_interleave(2, dim=1)


def weight_matrices(call: ConvCall) -> Tensor:
    """[groups, O / groups, taps * C / groups]."""
    outputs, channels = call.weight.shape[:2]
    weight = call.weight.flatten(2).transpose(1, 2)
    return weight.reshape(call.groups, outputs // call.groups, call.taps * channels)


def column_matrices(columns: Tensor, call: ConvCall) -> Tensor:
    """Sampled values in the order [pixels, taps, C], to [groups, pixels, taps * C / groups]."""
    channels = call.weight.shape[1]
    if call.groups == 1:
        return columns.reshape(1, -1, call.taps * channels)
    columns = columns.reshape(-1, call.taps, call.groups, channels).permute(2, 0, 1, 3)
    return columns.flatten(2)
