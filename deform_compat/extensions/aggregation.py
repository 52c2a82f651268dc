"""``deform_aggregate`` as DCNv3 and DCNv4 ask for it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy

from deform_compat.core.arguments import as_int, as_sizes, check_rank, check_tensors
from deform_compat.core.torch_state import is_dynamo_tracing, untraced
from deform_compat.dispatch.functions import deform_aggregate
from deform_compat.dispatch.gradient_layout import laid_out_like
from deform_compat.dispatch.path import gradients
from deform_compat.dispatch.request import cast, make_request
from deform_compat.extensions.softmax import logit_gradient, softmax
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.aggregate.call import (
    AggregateOptions,
    AggregateTensors,
    check_limits,
    count_taps,
)
from deform_compat.operators.base import Gradients
from deform_compat.operators.window import Window


class Layer(NamedTuple):
    """What an entry point's caller states. ``deform_aggregate`` describes the options."""

    window: Window
    groups: int
    group_channels: int
    offset_scale: float
    remove_center: bool


def forward(input: Tensor, offset: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    options = _checked_options(input, layer)
    return _aggregate(AggregateTensors(input, _flat(offset), _flat(mask)), options)


def backward(
    input: Tensor, offset: Tensor, mask: Tensor, layer: Layer, grad_output: Tensor
) -> list[Tensor]:
    """The gradients of the input, the offset and the mask."""
    options = _checked_options(input, layer)
    found = _gradients(AggregateTensors(input, _flat(offset), _flat(mask)), options, grad_output)
    return [
        laid_out_like(found["input"], input, pixel_axes=2),
        laid_out_like(found["offset"], offset, pixel_axes=2),
        laid_out_like(found["mask"], mask, pixel_axes=2),
    ]


def packed_forward(input: Tensor, packed: Tensor, layer: Layer, applies_softmax: bool) -> Tensor:
    """DCNv4's form, in which one tensor holds the offset and the mask.

    Each group's offsets come before its masks, and the end is padded to a multiple of 8.
    """
    options = _checked_options(input, layer)
    return _aggregate(_unpack(input, packed, options, applies_softmax), options)


def packed_backward(
    input: Tensor, packed: Tensor, layer: Layer, applies_softmax: bool, grad_output: Tensor
) -> list[Tensor]:
    """The gradients of the input and of ``packed``, whose padding gets zeros."""
    options = _checked_options(input, layer)
    tensors = _unpack(input, packed, options, applies_softmax)
    found = _gradients(tensors, options, grad_output)
    by_group = (options.groups, -1)
    grad_offset = found["offset"].unflatten(3, by_group)
    grad_mask = found["mask"].unflatten(3, by_group)
    if applies_softmax:
        grad_mask = logit_gradient(tensors.mask.unflatten(3, by_group), grad_mask)
    joined = torch.cat([grad_offset.to(grad_mask.dtype), grad_mask], dim=4).flatten(3)
    grad_packed = torch.nn.functional.pad(joined, (0, packed.shape[3] - joined.shape[3]))
    return [
        laid_out_like(found["input"], input, pixel_axes=2),
        laid_out_like(grad_packed, packed, pixel_axes=2),
    ]


def _aggregate(tensors: AggregateTensors, options: AggregateOptions) -> Tensor:
    """It goes through the public function, which is what ``torch.fx`` records."""
    return deform_aggregate(
        tensors.input,
        tensors.offset,
        tensors.mask,
        kernel_size=options.kernel_size,
        stride=options.stride,
        padding=options.padding,
        dilation=options.dilation,
        groups=options.groups,
        offset_scale=options.offset_scale,
        remove_center=options.remove_center,
    )


def _gradients(
    tensors: AggregateTensors, options: AggregateOptions, grad_output: Tensor
) -> Gradients:
    check_tensors(AGGREGATE.names, tensors)
    tensors = cast(AGGREGATE, tensors, fast=True)  # Autocast may have been on in the forward alone.
    return gradients(make_request(AGGREGATE, tensors, options), grad_output, AGGREGATE.names)


def _checked_options(input: Tensor, layer: Layer) -> AggregateOptions:
    """It checks the limits of size too, since the steps after it may copy a tensor."""
    with untraced():
        groups = as_int("group", layer.groups, minimum=1)
    options = AggregateOptions(
        kernel_size=layer.window.kernel,
        stride=layer.window.stride,
        padding=layer.window.padding,
        dilation=layer.window.dilation,
        groups=groups,
        offset_scale=layer.offset_scale,
        remove_center=layer.remove_center,
    )
    if isinstance(input, Proxy):  # torch.fx knows no shapes.
        return options
    with untraced():
        _check_channels(input, groups, as_int("group_channels", layer.group_channels, minimum=0))
        if not is_dynamo_tracing():  # The operator in its graph checks.
            check_limits(input, options)
    return options


def _check_channels(input: Tensor, groups: int, group_channels: int) -> None:
    check_tensors(("input",), (input,))
    check_rank("input", input, "[batch, height, width, channels]")
    if input.shape[3] != groups * group_channels:
        raise RuntimeError(
            f"input has {input.shape[3]} channels, expected group * group_channels = {groups} "
            f"* {group_channels}. Channels come last: [batch, height, width, channels]."
        )


def _flat(tensor: Tensor) -> Tensor:
    """Upstream's kernel reads plain memory, so groups, taps and (x, y) may each have an axis."""
    if isinstance(tensor, Tensor) and tensor.dim() > 4:  # Validation reports what is no tensor.
        return tensor.flatten(3)
    return tensor


def _unpack(
    input: Tensor, packed: Tensor, options: AggregateOptions, applies_softmax: bool
) -> AggregateTensors:
    kernel = as_sizes("kernel", options.kernel_size, minimum=1)
    taps = count_taps(kernel, options.remove_center)
    if not isinstance(packed, Proxy):  # torch.fx knows no shapes.
        _check_packed(packed, options.groups, taps)
    shape = (packed.shape[0], packed.shape[1], packed.shape[2], options.groups, 3 * taps)
    by_group = packed[..., : options.groups * taps * 3].reshape(shape)
    offset = by_group[..., : 2 * taps].flatten(3)
    mask = by_group[..., 2 * taps :]
    if applies_softmax:
        mask = softmax(mask)
    return AggregateTensors(input, offset, mask.flatten(3))


def _check_packed(packed: Tensor, groups: int, taps: int) -> None:
    check_tensors(("offset_mask",), (packed,))
    check_rank("offset_mask", packed, "[batch, height, width, groups * taps * 3 + padding]")
    with untraced():
        channels = packed.shape[3]
    used = groups * taps * 3
    if channels < used or (channels > used and channels % 8):
        raise RuntimeError(
            f"offset_mask has {channels} channels, expected {used} (3 for each of {taps} taps "
            f"in {groups} groups) padded to a multiple of 8. Check the kernel size, group and "
            f"remove_center."
        )
