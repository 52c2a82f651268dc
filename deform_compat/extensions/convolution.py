"""A convolution as mmcv and DCNv2 ask for it: fast, and with no offset gradient at -1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from deform_compat.core.arguments import as_int, as_pair, check_rank, check_tensors, dtype_mismatch
from deform_compat.core.calls import ConvCall, Tensors
from deform_compat.core.validation import kernel_of
from deform_compat.dispatch.autocast import cast_for_conv
from deform_compat.dispatch.conv_request import ConvRequest, conv_request
from deform_compat.extensions.checks import untraced
from deform_compat.native import stock

# A patch that is waiting for torchvision takes effect now, and not in the middle of a capture.
stock.import_error()


class ConvOptions(NamedTuple):
    """Unchecked. The caller states the kernel and groups, though the tensors imply them."""

    kernel: Any  # None if the caller does not state it
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    offset_groups: Any


def forward_request(tensors: tuple[Any, ...], options: ConvOptions) -> ConvRequest:
    """``tensors`` are input, offset, weight, bias and mask."""
    _check_tensors(tensors)
    with untraced():
        _check_kernel(options.kernel, tensors[2])
    request = conv_request(
        tensors, options.stride, options.padding, options.dilation, fast=True, zero_edge=True
    )
    if request.late_bias is not None:
        raise dtype_mismatch("bias", request.late_bias, request.call.input, float32_too=False)
    with untraced():
        _check_groups(request.call, options)
    return request


def backward_call(tensors: Tensors, options: ConvOptions) -> ConvCall:
    """It always casts as autocast does, since that may have been on in the forward alone."""
    _check_tensors(tensors)
    return forward_request(cast_for_conv(tensors, fast=True), options).call


def _check_tensors(tensors: Sequence[Any]) -> None:
    check_tensors(ConvCall._fields[:5], tensors, optional=("bias", "mask"))
    check_rank("input", tensors[0], "[batch, channels, height, width]")


def _check_kernel(stated: Any, weight: Tensor) -> None:
    if stated is not None and as_pair("kernel", stated, 1) != kernel_of(weight):
        raise RuntimeError(
            f"the kernel's height and width are given as {stated}, but the weight's are "
            f"{kernel_of(weight)}"
        )


def _check_groups(call: ConvCall, options: ConvOptions) -> None:
    if as_int("group", options.groups, 1) != call.groups:
        raise RuntimeError(
            f"input has {call.input.shape[1]} channels, expected weight.shape[1] = "
            f"{call.weight.shape[1]} in each of {options.groups} groups. Check the layer's "
            f"in_channels."
        )
    if as_int("deformable_group", options.offset_groups, 1) != call.offset_groups:
        raise RuntimeError(
            f"offset has {call.offset.shape[1]} channels, expected {2 * call.taps} for each of "
            f"{options.offset_groups} deformable groups. Check the layer that predicts it."
        )
