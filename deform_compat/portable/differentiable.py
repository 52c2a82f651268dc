"""Both operators as ordinary differentiable PyTorch, for double backward and ``torch.func``.

It holds every sample at once, so it needs far more memory than the tiled form.
"""

from __future__ import annotations

import torch
from torch import Tensor

from deform_compat.core.calls import AggregateCall, Call, ConvCall, Pair
from deform_compat.portable import layout
from deform_compat.portable.table import corner_steps, locate, make_table


def differentiable_form(call: Call) -> Tensor:
    return _convolve(call) if isinstance(call, ConvCall) else _aggregate(call)


def _sample(image: Tensor, samples: layout.Samples, size: Pair, zero_edge: bool) -> Tensor:
    """[samples, D]."""
    table = make_table(image)
    cells = locate(samples.y, samples.x, samples.plane, size, keep_edge=not zero_edge)
    row = cells.row
    if not zero_edge:
        # A sample at exactly -1 reads the image for its slope alone, with weight zero.
        # It reads a finite copy, or that zero would let a NaN into its value.
        row = row + ((samples.y == -1) | (samples.x == -1)) * table.shape[0]
        table = torch.cat([table, table.nan_to_num(0.0, 0.0, 0.0)])
    row = row.flatten()
    first, *rest = (
        table.index_select(0, row + step) * weight.reshape(-1, 1)
        for step, weight in zip(corner_steps(size), cells.corner_weights(samples.mask))
    )
    return first + rest[0] + rest[1] + rest[2]


def _convolve(call: ConvCall) -> Tensor:
    image = layout.conv_image(call.input, call.offset_groups)
    columns = _sample(image, layout.conv_samples(call), call.image_size, call.zero_edge)
    weight = layout.weight_matrices(call, columns.dtype)
    output = torch.bmm(weight, layout.column_matrices(columns, call).transpose(1, 2))
    images, channels, rows, width = call.output_shape
    output = output.reshape(channels, images, rows, width).transpose(0, 1)
    if call.bias is not None:
        output = output + call.bias.to(output.dtype).reshape(-1, 1, 1)
    return output.to(call.input.dtype).contiguous()


def _aggregate(call: AggregateCall) -> Tensor:
    image = layout.aggregate_image(call.input, call.groups)
    values = _sample(image, layout.aggregate_samples(call), call.image_size, call.zero_edge)
    output: Tensor = values.unflatten(0, (-1, call.taps)).sum(dim=1)
    return output.reshape(call.output_shape).to(call.input.dtype)
