"""The convolution as ordinary PyTorch, and the layouts that the portable back end shares."""

import torch
from torch import Tensor

from deform_compat.core.arguments import Pair
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.table import Samples, read_all
from deform_compat.operators.window import steps


def plain_form(call: ConvCall) -> Tensor:
    columns = read_all(image_of(call.input, call.offset_groups), samples_of(call), call.zero_edge)
    weight = weight_matrices(call, columns.dtype)
    output = torch.bmm(weight, column_matrices(columns, call).transpose(1, 2))
    images, channels, rows, width = call.output_shape
    output = output.reshape(channels, images, rows, width).transpose(0, 1)
    if call.bias is not None:
        output = output + call.bias.to(output.dtype).reshape(-1, 1, 1)
    # contiguous() would ask whether the batch is 1, and an exported graph would keep the answer.
    return output.to(call.input.dtype).clone(memory_format=torch.contiguous_format)


def positions(call: ConvCall, origin: Pair = (0, 0)) -> tuple[Tensor, Tensor]:
    """y and x as [N, offset_groups, taps, Ho, Wo], in float32 or better.

    ``origin`` is the first output pixel, for a call that was cut out of a larger one.
    """
    window, (rows, columns) = call.window, call.output_size
    offset = call.offset.to(working_dtype(call.input.dtype))
    kh, kw = window.kernel
    tap_y = steps(kh, window.dilation[0], offset)[:, None].expand(kh, kw).reshape(-1, 1, 1)
    tap_x = steps(kw, window.dilation[1], offset)[None, :].expand(kh, kw).reshape(-1, 1, 1)
    base_y = tap_y + window.starts(0, origin[0], rows, offset)[:, None]
    base_x = tap_x + window.starts(1, origin[1], columns, offset)
    shape = (offset.shape[0], call.offset_groups, call.taps, rows, columns)
    return offset[:, 0::2].reshape(shape) + base_y, offset[:, 1::2].reshape(shape) + base_x


def on_lower_edge(call: ConvCall) -> Tensor:
    """In the offset's shape: True for both axes of a sample with a coordinate of exactly -1."""
    y, x = positions(call)
    return ((y == -1) | (x == -1)).flatten(1, 2).repeat_interleave(2, dim=1)


def image_of(input: Tensor, groups: int) -> Tensor:
    """A view as [N, groups, H, W, D]."""
    images, channels, height, width = input.shape
    return input.reshape(images, groups, channels // groups, height, width).permute(0, 1, 3, 4, 2)


def samples_of(call: ConvCall, origin: Pair = (0, 0), index: torch.dtype = torch.int64) -> Samples:
    """As [N, Ho, Wo, taps, groups], so that a pixel's values are [taps, C]."""
    y, x = positions(call, origin)
    mask = None if call.mask is None else _pixels_first(call.mask.to(y.dtype).reshape(y.shape))
    plane = torch.arange(y.shape[0] * call.offset_groups, device=y.device, dtype=index)
    return Samples(
        _pixels_first(y), _pixels_first(x), mask, plane.reshape(-1, 1, 1, 1, call.offset_groups)
    )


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
    columns = columns.reshape(-1, call.taps, call.groups, channels).permute(2, 0, 1, 3)
    return columns.flatten(2)
