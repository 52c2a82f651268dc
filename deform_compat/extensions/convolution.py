"""A convolution as mmcv and DCNv2 ask for it: fast, and with no offset gradient at -1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from deform_compat.core.arguments import as_int, as_pair, check_rank, check_tensors, dtype_mismatch
from deform_compat.core.torch_state import untraced
from deform_compat.dispatch import functions  # noqa: F401 - it defines the dispatcher operators
from deform_compat.dispatch.autocast import cast
from deform_compat.dispatch.request import Request, make_request
from deform_compat.operators.base import Tensors
from deform_compat.operators.conv import CONV, stock
from deform_compat.operators.conv.call import ConvCall, kernel_of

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


def forward_request(tensors: tuple[Any, ...], options: ConvOptions) -> Request:
    """``tensors`` are input, offset, weight, bias and mask."""
    _check_tensors(tensors)
    with untraced():
        _check_kernel(options.kernel, tensors[2])
    zero_edge = fast = True
    window = (options.stride, options.padding, options.dilation)
    request = make_request(CONV, tensors, (*window, zero_edge, fast))
    if request.leftover is not None:
        raise dtype_mismatch("bias", tensors[3], request.call.input, float32_too=False)
    with untraced():
        _check_groups(request.call, options)
    return request


def backward_request(tensors: Tensors, options: ConvOptions) -> Request:
    """It always casts as autocast does, since that may have been on in the forward alone."""
    _check_tensors(tensors)
    return forward_request(cast(CONV, tensors, fast=True), options)


def _check_tensors(tensors: Sequence[Any]) -> None:
    check_tensors(CONV.names, tensors, CONV.optional)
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
