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
from deform_compat.dispatch.execute import execute_backward
from deform_compat.dispatch.request import Request, cast, check_limits, make_request
from deform_compat.native import interop, torchvision_op
from deform_compat.native.torchvision_op import BACKWARD, FORWARD, Arguments, operands_of
from deform_compat.operators.base import differentiable
from deform_compat.operators.conv import CONV
from deform_compat.settings import state

_DEVICE_KEYS = ("CPU", "CUDA", "PrivateUse1", "MPS", "XPU", "XLA", "HPU", "MTIA", "Lazy", "Meta")


@functools.cache  # torch drops what a library registered when the library is collected
def register() -> object:
    slots = [(FORWARD, "BackendSelect", _forward), (BACKWARD, "BackendSelect", _backward)]
    for device in _DEVICE_KEYS:
        slots.append((FORWARD, f"Autocast{device}", _autocast))
        if not torchvision_op.has_kernel(FORWARD, f"Autograd{device}"):  # we could not pass it on
            slots.append((FORWARD, f"Autograd{device}", _autograd))
    library = torch.library.Library("torchvision", "IMPL")
    for operator, key, kernel in slots:
        was_empty = not torchvision_op.has_kernel(operator, key)
        overload = torchvision_op.overload(operator)
        if torch_dispatcher.stand_in(library, overload, key, kernel) and was_empty:
            torchvision_op.filled_by_patch.add((operator, key))
    return library


def _request(given: Arguments, in_kernel: bool) -> Request:
    if given.input.dim() == 3:
        raise RuntimeError(
            f"input must have 4 dimensions, got shape {tuple(given.input.shape)}. Only "
            f"deform_compat.deform_conv2d takes unbatched tensors, not torchvision's operator."
        )
    options = given.options(state.settings.fast)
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
        check_tensors(Arguments._fields, operands_of(given))
    return bool(given.input.is_meta)


def _forward(*arguments: Any) -> Any:
    given = Arguments(*arguments)
    if _is_shape_only(given):
        return torchvision_op.output_like(*arguments)
    if not state.installed:
        return torch_dispatcher.call_device_kernel(torchvision_op.overload(FORWARD), arguments)
    return path.from_kernel(_request(given, in_kernel=True))


def _backward(grad: Tensor, *arguments: Any) -> Any:
    given = Arguments(*arguments)
    if _is_shape_only(given):
        return torchvision_op.gradients_like(grad, *arguments)
    if not state.installed:
        overload = torchvision_op.overload(BACKWARD)
        return torch_dispatcher.call_device_kernel(overload, (grad, *arguments))
    call = _request(given, in_kernel=True).call
    # A bias of another dtype is added outside the call, and promotes the output.
    part = grad if call.bias is not None else grad.to(call.input.dtype)
    check_like("grad", part, call.input, call.output_shape)
    found = execute_backward(call, torch_state.materialised(part), differentiable(call))
    bias = found["bias"] if "bias" in found else grad.sum(dim=(0, 2, 3)).to(given.bias.dtype)
    mask = found["mask"] if "mask" in found else torch.zeros_like(given.mask)
    bias = bias if given.bias.dim() == 1 else bias.reshape(given.bias.shape)
    return found["input"], found["weight"], found["offset"], mask, bias


def _autograd(*arguments: Any) -> Any:
    """Leaves captured graphs to torchvision's formula: Inductor's disk cache outlives the patch."""
    tensors = operands_of(arguments)
    captured = torch_state.is_capturing() and not torch_state.needs_decomposition(tensors)
    if (captured or not state.installed) and not torchvision_op.unusable:
        return torchvision_op.run(FORWARD, "Autograd", *arguments)
    return path.from_autograd_key(_request(Arguments(*arguments), in_kernel=False))


def _autocast(*arguments: Any) -> Any:
    """Captured graphs get the default rule even under fast=True, for the same reason."""
    given = Arguments(*arguments)
    dtype = given.input.dtype
    fast = state.settings.fast and not torch_state.is_capturing()
    if state.installed:
        casts = fast or not interop.skips_autocast(CONV, given.tensors)
    else:
        casts = torchvision_op.casts_under_autocast(given.input.device.type)
    if casts:
        if state.installed:
            check_limits(CONV, given.tensors, given.options(fast))
        tensors = cast(CONV, operands_of(given).in_call_order(), fast)
        given = given._replace(**dict(zip(CONV.names, tensors)))
    with autocast_off():
        output = torchvision_op.overload(FORWARD)(*given)
    return output.to(dtype) if casts else output
