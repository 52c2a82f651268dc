"""The convolution as ordinary PyTorch, and the layouts that the portable back end shares."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import Pair
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import untraced
from deform_compat.operators import gather
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.misfit import nan_unless_sizes_fit
from deform_compat.operators.table import Axis, Samples
from deform_compat.operators.window import steps

_THIN = 16  # channels in an offset group, too few for a product of their own


def decomposition(call: ConvCall) -> Tensor:
    groups, (mask, _) = call.offset_groups, _mask_and_plane(call, torch.int64)
    group = torch.arange(groups, device=call.input.device).reshape(-1, 1, 1, 1)
    image, (y, x) = call.input.permute(0, 2, 3, 1), _axes(call, (0, 0), torch.int64)
    table, corners, cells = gather.locate(image, y, x, group, groups, call.zero_edge)
    rows, weights = _stacked(corners), _stacked(cells.corner_weights())
    if mask is not None:  # after the stack, for the reason in gather.corner_weights
        weights = weights * mask.flatten(3).unsqueeze(3)
    if groups > 1:
        rows, weights = rows.transpose(1, 2), weights.transpose(1, 2)
    columns = _columns(table, rows.flatten(1, 2), weights.flatten(1, 2))
    weight = weight_matrices(call, columns.dtype)
    output = torch.bmm(weight, column_matrices(columns, call).transpose(1, 2))
    images, channels, height, width = call.output_shape
    output = output.reshape(channels, images, height, width).transpose(0, 1)
    if call.bias is not None:
        output = output + call.bias.to(output.dtype).reshape(-1, 1, 1)
    output = nan_unless_sizes_fit(output, call).to(call.input.dtype)
    # contiguous() would ask whether the batch is 1, and an exported graph would keep the answer.
    return output.clone(memory_format=torch.contiguous_format)


def _stacked(corners: list[Tensor]) -> Tensor:
    return torch.stack([corner.flatten(3) for corner in corners], dim=3)


def _columns(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """From [N, taps * groups, 4, pixels] twice. Runtimes are quick at transposing matrices only."""
    images, samples, _, pixels = rows.shape
    with untraced():
        is_thin = int(table.shape[1]) <= _THIN
    if is_thin:
        rows, weights = (t.flatten(2).transpose(1, 2) for t in (rows, weights))
        shares = functional.embedding(rows, table) * weights.unsqueeze(3)
        return shares.reshape(images, 4, pixels * samples * table.shape[1]).sum(1)
    rows, weights = (
        t.flatten(1, 2).transpose(1, 2).reshape(images, pixels, samples, 4) for t in (rows, weights)
    )
    return gather.weighted_sums(table, rows, weights)


def _axes(call: ConvCall, origin: Pair, dtype: torch.dtype) -> tuple[Axis, Axis]:
    """Offsets as [N, offset_groups, taps, Ho, Wo]. Starts are of rank 3, and in ``dtype``.

    ``origin`` is the first output pixel, for a call that was cut out of a larger one.
    """
    window, (rows, columns) = call.window, call.output_size
    offset = call.offset.to(working_dtype(call.input.dtype))
    (kh, kw), kind = window.kernel, (dtype, offset.device)
    tap_y = steps(kh, window.dilation[0], *kind)[:, None].expand(kh, kw).reshape(-1, 1, 1)
    tap_x = steps(kw, window.dilation[1], *kind)[None, :].expand(kh, kw).reshape(-1, 1, 1)
    base_y = tap_y + window.starts(0, origin[0], rows, *kind)[:, None]
    base_x = tap_x + window.starts(1, origin[1], columns, *kind)
    shape = (offset.shape[0], call.offset_groups, call.taps, rows, columns)
    return Axis(base_y, offset[:, 0::2].reshape(shape)), Axis(
        base_x, offset[:, 1::2].reshape(shape)
    )


def on_lower_edge(call: ConvCall) -> Tensor:
    """In the offset's shape: True for both axes of a sample with a coordinate of exactly -1."""
    y, x = (axis.start + axis.offset for axis in _axes(call, (0, 0), torch.int32))
    return ((y == -1) | (x == -1)).flatten(1, 2).repeat_interleave(2, dim=1)


def image_of(input: Tensor, groups: int) -> Tensor:
    """A view as [N, groups, H, W, D]."""
    images, channels, height, width = input.shape
    return input.reshape(images, groups, channels // groups, height, width).permute(0, 1, 3, 4, 2)


def samples_of(call: ConvCall, origin: Pair = (0, 0), index: torch.dtype = torch.int64) -> Samples:
    """As [N, Ho, Wo, taps, groups], so that a pixel's values are [taps, C]."""
    y, x = (
        Axis(axis.start.permute(1, 2, 0).unsqueeze(3), _pixels_first(axis.offset))
        for axis in _axes(call, origin, index)
    )
    mask, plane = _mask_and_plane(call, index)
    mask = None if mask is None else _pixels_first(mask)
    return Samples(y, x, mask, plane)


def _mask_and_plane(call: ConvCall, index: torch.dtype) -> tuple[Tensor | None, Tensor]:
    images, groups, mask = call.offset.shape[0], call.offset_groups, call.mask
    if mask is not None:
        mask = mask.to(working_dtype(call.input.dtype))
        mask = mask.reshape(images, groups, call.taps, *call.output_size)
    plane = torch.arange(images * groups, device=call.offset.device, dtype=index)
    return mask, plane.reshape(-1, 1, 1, 1, groups)


def _pixels_first(values: Tensor) -> Tensor:
    return values.permute(0, 3, 4, 2, 1).contiguous()


def weight_matrices(call: ConvCall, dtype: torch.dtype) -> Tensor:
    """[groups, O / groups, taps * C / groups]."""
    outputs, channels = call.weight.shape[:2]
    weight = call.weight.to(dtype).permute(0, 2, 3, 1)
    return weight.reshape(call.groups, outputs // call.groups, call.taps * channels)


def column_matrices(columns: Tensor, call: ConvCall) -> Tensor:
    """Sampled values in the order [pixels, taps, C], to [groups, pixels, taps * C / groups]."""
    channels = call.weight.shape[1]
    if call.groups == 1:
        return columns.reshape(1, -1, call.taps * channels)
    columns = columns.reshape(-1, call.taps, call.groups, channels).permute(2, 0, 1, 3)
    return columns.flatten(2)
