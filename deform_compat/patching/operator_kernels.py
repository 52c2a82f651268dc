"""Our kernels for torchvision's operators.

They serve what the function swap cannot reach: names imported before the patch, direct
``torch.ops`` calls, and scripted, compiled and exported graphs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deform_compat.core import settings
from deform_compat.core.arguments import check_tensors, dtype_mismatch
from deform_compat.core.torch_state import autocast_off, is_plain_eager, needs_differentiable_form
from deform_compat.dispatch.autocast import cast_for_conv, casts
from deform_compat.dispatch.conv import convolve
from deform_compat.dispatch.conv_request import ConvRequest, conv_request
from deform_compat.dispatch.execute import execute, execute_backward
from deform_compat.native import stock

_NAMES = ("input", "weight", "offset", "mask", "bias")


def _user_tensors(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """From the operator's order to the function's. Without ``use_mask`` the mask is a dummy."""
    input, weight, offset, mask, bias = arguments[:5]
    return input, offset, weight, bias, mask if arguments[13] else None


def _request(arguments: tuple[Any, ...], in_kernel: bool) -> ConvRequest:
    stride, padding, dilation = arguments[5:7], arguments[7:9], arguments[9:11]
    fast = settings.current.fast
    request = conv_request(
        _user_tensors(arguments), stride, padding, dilation, fast, in_kernel=in_kernel
    )
    if request.unbatched:
        raise RuntimeError(
            f"input must have 4 dimensions, got shape {tuple(arguments[0].shape)}. Only "
            f"deform_compat.deform_conv2d takes unbatched tensors, not torchvision's operator."
        )
    implied = (request.call.groups, request.call.offset_groups)
    if arguments[11:13] != implied:
        raise RuntimeError(
            f"groups and offset_groups are {arguments[11:13]}, but the shapes of input, weight "
            f"and offset imply {implied}"
        )
    return request


def _is_shape_only(tensors: tuple[Any, ...]) -> bool:
    """Meta and fake tensors. One among real ones is an error, not uninitialised memory."""
    check_tensors(_NAMES, tensors)
    return bool(tensors[0].is_meta)


def forward(*arguments: Any) -> Any:
    if _is_shape_only(arguments[:5]):
        input, weight, offset = arguments[:3]
        return input.new_empty((input.shape[0], weight.shape[0], *offset.shape[2:]))
    request = _request(arguments, in_kernel=True)
    with torch.no_grad():
        return request.finish(execute(request.call))


def backward(grad: Tensor, *arguments: Any) -> tuple[Any, ...]:
    if _is_shape_only(arguments[:5]):
        return tuple(tensor.new_empty(tensor.shape) for tensor in arguments[:5])
    request = _request(arguments, in_kernel=True)
    call, (mask, bias) = request.call, arguments[3:5]
    check_tensors(("input", "grad"), (call.input, grad))
    if grad.shape != call.output_shape:
        raise RuntimeError(
            f"grad has shape {tuple(grad.shape)}, expected the output's {call.output_shape}"
        )
    if request.late_bias is None and grad.dtype != call.input.dtype:
        raise dtype_mismatch("grad", grad, call.input, float32_too=False)
    wanted = [tensor is not None for tensor in call.tensors]
    gradients = execute_backward(call, grad.to(call.input.dtype), wanted)
    grad_input, grad_offset, grad_weight, grad_bias, grad_mask = gradients
    if grad_bias is None:
        grad_bias = grad.sum(dim=(0, 2, 3)).to(bias.dtype)
    if grad_mask is None:
        grad_mask = torch.zeros_like(mask)
    return grad_input, grad_weight, grad_offset, grad_mask, grad_bias.reshape(bias.shape)


def autograd(*arguments: Any) -> Any:
    """Acts only where no graph is captured: Inductor's disk cache outlives the patch."""
    tensors = arguments[:5]
    if is_plain_eager(tensors) or needs_differentiable_form(tensors):
        return convolve(_request(arguments, in_kernel=False))
    return stock.run(stock.FORWARD, "Autograd", *arguments)


def autocast(*arguments: Any) -> Any:
    """Captured graphs get the default rule even under fast=True, for the same reason."""
    tensors = _user_tensors(arguments)
    fast = settings.current.fast and is_plain_eager(tensors)
    if not casts(tensors, fast):
        with autocast_off():
            return torch.ops.torchvision.deform_conv2d(*arguments)
    input, offset, weight, bias, mask = cast_for_conv(tensors, fast)
    assert input is not None
    if mask is None:
        mask = arguments[3].to(input.dtype)
    with autocast_off():
        output = torch.ops.torchvision.deform_conv2d(
            input, weight, offset, mask, bias, *arguments[5:]
        )
    return output.to(tensors[0].dtype)
