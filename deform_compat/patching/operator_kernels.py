"""Our kernels for torchvision's operators.

They serve what the function swap cannot reach: names imported before the patch, direct
``torch.ops`` calls, and scripted, compiled and exported graphs.

The forward and backward go under ``BackendSelect``, which every call passes just before its
device's kernel. So one registration serves all devices, and torchvision's kernels stay in their
slots, where the native back end calls them and where a device may still add its own later.

Removing a kernel crashes any thread that is inside it. So they stay for the life of the process,
and pass each call on to torchvision while the patch is off.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import torch_dispatcher, torch_state
from deform_compat.core.arguments import check_like, check_tensors
from deform_compat.core.private import autocast_off
from deform_compat.dispatch import path
from deform_compat.dispatch.execute import execute, execute_backward
from deform_compat.dispatch.request import Request, cast, make_request
from deform_compat.operators.conv import CONV, stock
from deform_compat.operators.conv.stock import BACKWARD, FORWARD, Arguments
from deform_compat.startup import state

_DEVICE_KEYS = ("CPU", "CUDA", "PrivateUse1", "MPS", "XPU", "XLA", "HPU", "MTIA", "Lazy", "Meta")


@functools.cache  # torch drops what a library registered when the library is collected
def register() -> object:
    slots = [(FORWARD, "BackendSelect", _forward), (BACKWARD, "BackendSelect", _backward)]
    for device in _DEVICE_KEYS:
        slots.append((FORWARD, f"Autocast{device}", _autocast))
        if not stock.has_kernel(FORWARD, f"Autograd{device}"):  # we could not pass calls to it
            slots.append((FORWARD, f"Autograd{device}", _autograd))
    library = torch.library.Library("torchvision", "IMPL")
    for operator, key, kernel in slots:
        was_empty = not stock.has_kernel(operator, key)
        if torch_dispatcher.stand_in(library, stock.overload(operator), key, kernel) and was_empty:
            stock.filled_by_patch.add((operator, key))
    return library


def _request(given: Arguments, in_kernel: bool) -> Request:
    if given.input.dim() == 3:
        raise RuntimeError(
            f"input must have 4 dimensions, got shape {tuple(given.input.shape)}. Only "
            f"deform_compat.deform_conv2d takes unbatched tensors, not torchvision's operator."
        )
    options = (*given.window, False, state.settings.fast)
    request = make_request(CONV, given.tensors, options, in_kernel)
    implied = (request.call.groups, request.call.offset_groups)
    if (given.groups, given.offset_groups) != implied:
        raise RuntimeError(
            f"groups and offset_groups are {given.groups, given.offset_groups}, but the shapes "
            f"of input, weight and offset imply {implied}"
        )
    return request


def _is_shape_only(given: Arguments) -> bool:
    """Meta and fake tensors. One among real ones is an error, not uninitialised memory."""
    if given.input.is_meta:
        check_tensors(Arguments._fields, given[:5])
    return bool(given.input.is_meta)


def _forward(*arguments: Any) -> Any:
    given = Arguments(*arguments)
    if _is_shape_only(given):
        return stock.output_like(*arguments)
    if not state.installed:
        return torch_dispatcher.call_device_kernel(stock.overload(FORWARD), arguments)
    request = _request(given, in_kernel=True)
    with torch.no_grad():
        return request.finish(execute(request.call))


def _backward(grad: Tensor, *arguments: Any) -> Any:
    given = Arguments(*arguments)
    if _is_shape_only(given):
        return stock.gradients_like(grad, *arguments)
    if not state.installed:
        return torch_dispatcher.call_device_kernel(stock.overload(BACKWARD), (grad, *arguments))
    call = _request(given, in_kernel=True).call
    # A bias of another dtype is added outside the call, and promotes the output.
    part = grad if call.bias is not None else grad.to(call.input.dtype)
    check_like("grad", part, call.input, call.output_shape)
    wanted = [tensor is not None for tensor in call.tensors]
    input, offset, weight, bias, mask = execute_backward(
        call, torch_state.materialised(part), wanted
    )
    if bias is None:
        bias = grad.sum(dim=(0, 2, 3)).to(given.bias.dtype)
    if mask is None:
        mask = torch.zeros_like(given.mask)
    return input, weight, offset, mask, bias.reshape(given.bias.shape)


def _autograd(*arguments: Any) -> Any:
    """Leaves captured graphs to torchvision's formula: Inductor's disk cache outlives the patch."""
    captured = torch_state.is_capturing() and not torch_state.needs_plain_form(arguments[:5])
    if (captured or not state.installed) and not stock.unusable:
        return stock.run(FORWARD, "Autograd", *arguments)
    return path.from_autograd_key(_request(Arguments(*arguments), in_kernel=False))


def _autocast(*arguments: Any) -> Any:
    """Captured graphs get the default rule even under fast=True, for the same reason."""
    given = Arguments(*arguments)
    fast = state.settings.fast and not torch_state.is_capturing()
    if state.installed:
        casts = fast or not CONV.stock_skips_autocast(given.tensors)
    else:
        casts = stock.casts_under_autocast(given.input.device.type)
    if casts:
        tensors = cast(CONV, stock.in_call_order(given), fast)
        given = given._replace(**dict(zip(CONV.names, tensors)))
    with autocast_off():
        output = stock.overload(FORWARD)(*given)
    return output.to(arguments[0].dtype) if casts else output
