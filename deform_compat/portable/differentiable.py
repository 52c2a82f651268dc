"""Both operators as ordinary PyTorch: for double backward, ``torch.func`` and exported graphs.

It holds every sample at once, so it needs far more memory than the tiled form. To stay
exportable it has no tensor of rank above 5, and only what ONNX opset 11 and TensorRT can express.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.calls import AggregateCall, Call, ConvCall
from deform_compat.portable import layout
from deform_compat.portable.table import BORDER, Cells, corner_steps, make_table


def differentiable_form(call: Call) -> Tensor:
    return _convolve(call) if isinstance(call, ConvCall) else _aggregate(call)


def _split(coordinate: Tensor, length: int, zero_edge: bool) -> tuple[Tensor, Tensor]:
    """The pixel at or before each coordinate, counted from the table's border, and the rest.

    A sample outside the image moves into the border. So does a NaN, whose rest stays NaN.
    Runtimes disagree on what clamp, >= and <= do with NaN, so none of them is used.
    """
    outside = (coordinate < -1) | (coordinate > length)
    if zero_edge:
        outside = outside | (coordinate == -1)
    coordinate = coordinate.masked_fill(outside, -BORDER)
    whole = coordinate.detach().floor().masked_fill(~(coordinate > -BORDER), -BORDER)
    return whole.to(torch.int64) + BORDER, coordinate - whole


def _columns(call: Call, image: Tensor, samples: layout.Samples) -> Tensor:
    """From samples as [N, Ho, Wo, taps, groups] to their values as [N, Ho, Wo, taps, C]."""
    height, width = call.image_size
    table = make_table(image)
    top, down = _split(samples.y, height, call.zero_edge)
    left, right = _split(samples.x, width, call.zero_edge)
    row = (samples.plane * (height + 2 * BORDER) + top) * (width + 2 * BORDER) + left
    if not call.zero_edge:
        # A sample at exactly -1 reads the image for its slope alone, with weight zero.
        # It reads a finite copy, or that zero would let a NaN into its value.
        row = row + ((samples.y == -1) | (samples.x == -1)) * table.shape[0]
        table = torch.cat([table, table.nan_to_num(0.0, 0.0, 0.0)])
    weights = Cells(row, down, right).corner_weights(samples.mask)
    row = row.flatten(3)
    # index_select would need a flat index, and torch.export cannot prove that it unflattens.
    first, *rest = (
        functional.embedding(row + step, table) * weight.flatten(3).unsqueeze(4)
        for step, weight in zip(corner_steps(call.image_size), weights)
    )
    values = first + rest[0] + rest[1] + rest[2]
    return values.reshape(*values.shape[:3], call.taps, image.shape[1] * image.shape[4])


def _convolve(call: ConvCall) -> Tensor:
    image = layout.conv_image(call.input, call.offset_groups)
    columns = _columns(call, image, layout.conv_samples(call))
    weight = layout.weight_matrices(call, columns.dtype)
    output = torch.bmm(weight, layout.column_matrices(columns, call).transpose(1, 2))
    images, channels, rows, width = call.output_shape
    output = output.reshape(channels, images, rows, width).transpose(0, 1)
    if call.bias is not None:
        output = output + call.bias.to(output.dtype).reshape(-1, 1, 1)
    # contiguous() would ask whether the batch is 1, and an exported graph would keep the answer.
    return output.to(call.input.dtype).clone(memory_format=torch.contiguous_format)


def _aggregate(call: AggregateCall) -> Tensor:
    image = layout.aggregate_image(call.input, call.groups)
    samples = layout.aggregate_samples(call)
    taps_first = layout.Samples(*[part.transpose(3, 4) for part in samples if part is not None])
    return _columns(call, image, taps_first).sum(dim=3).to(call.input.dtype).contiguous()
