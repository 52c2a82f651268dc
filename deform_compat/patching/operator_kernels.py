"""Our kernels for torchvision's operators.

They serve what the function swap cannot reach: names imported before the patch, direct
``torch.ops`` calls, and scripted, compiled and exported graphs. A call meets them in this order:

    Autocast<device>   ``_autocast`` casts, on the devices where torchvision has no rule in Python.
    Autograd<device>   ``_autograd`` adds double backward and ``torch.func``.
    BackendSelect      ``_forward`` and ``_backward`` route the call.

Every call passes ``BackendSelect`` just before its device's kernel. So one registration serves all
devices, and torchvision's kernels stay in their slots. The native back end calls them there, and a
device may still add its own later.

Removing a kernel crashes any thread that is inside it. So these stay for the life of the process,
and pass each call on to torchvision while the patch is off.

The dispatcher passes a kernel its operator's arguments by position. ``Arguments`` names them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from deform_compat.core import differentiation, tensor_kinds, torch_dispatcher, torch_state
from deform_compat.core.arguments import check_like, check_tensors
from deform_compat.core.private import autocast_off
from deform_compat.dispatch import path
from deform_compat.dispatch.execute import execute_backward
from deform_compat.dispatch.request import Request, cast, check_limits, make_request
from deform_compat.native import interop, torchvision_op
from deform_compat.native.torchvision_op import BACKWARD, FORWARD, Arguments, Operands
from deform_compat.operators.calls import differentiable
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvCall
from deform_compat.settings import state

_DEVICE_KEYS = ("CPU", "CUDA", "PrivateUse1", "MPS", "XPU", "XLA", "HPU", "MTIA", "Lazy", "Meta")


@functools.cache  # The cache keeps the library alive. If it were collected, its kernels would go.
def register() -> Library:
    library = Library("torchvision", "IMPL")
    _fill_slot(library, FORWARD, "BackendSelect", _forward)
    _fill_slot(library, BACKWARD, "BackendSelect", _backward)
    for device in _DEVICE_KEYS:
        _fill_slot(library, FORWARD, f"Autocast{device}", _autocast)
        # A device's own autograd kernel stays, since we could not pass a call on to it once ours
        # had its slot. torchvision's general one is under another key, "Autograd".
        if not torchvision_op.has_kernel(FORWARD, f"Autograd{device}"):
            _fill_slot(library, FORWARD, f"Autograd{device}", _autograd)
    return library


def _fill_slot(library: Library, operator: str, key: str, kernel: Callable[..., object]) -> None:
    was_empty = not torchvision_op.has_kernel(operator, key)
    is_ours = torch_dispatcher.stand_in(library, torchvision_op.overload(operator), key, kernel)
    if is_ours and was_empty:
        torchvision_op.filled_by_patch.add((operator, key))


def _autocast(*arguments: Any) -> Tensor:
    given = Arguments(*arguments)
    # A captured graph may outlive the patch, so it gets the default rule even with ``fast`` on.
    fast = state.settings.fast and not torch_state.is_capturing()
    if not _must_cast(given, fast):
        return _call_below_autocast(given)
    if state.installed:
        check_limits(CONV, given.tensors, given.options(fast))
    tensors = cast(CONV, given.operands.in_call_order(), fast)
    output = _call_below_autocast(given._replace(**tensors._asdict()))
    return output.to(given.input.dtype)


def _must_cast(given: Arguments, fast: bool) -> bool:
    if not state.installed:  # Our kernel may have displaced torchvision's rule, and owes its casts.
        return torchvision_op.casts_under_autocast(given.input.device.type)
    return fast or not interop.skips_autocast(CONV, given.tensors)


def _call_below_autocast(given: Arguments) -> Tensor:
    with autocast_off():
        output: Tensor = torchvision_op.overload(FORWARD)(*given)
    return output


def _autograd(*arguments: Any) -> Tensor:
    given = Arguments(*arguments)
    if _is_left_to_torchvisions_autograd(given):
        output: Tensor = torchvision_op.run(FORWARD, "Autograd", *arguments)
        return output
    return path.from_autograd_key(_request(given, in_kernel=False))


def _is_left_to_torchvisions_autograd(given: Arguments) -> bool:
    if torchvision_op.unusable:
        return False
    if not state.installed:
        return True
    # A captured graph must hold torchvision's formula, as Inductor's disk cache outlives the patch.
    return torch_state.is_capturing() and not differentiation.needs_decomposition(given.operands)


def _forward(*arguments: Any) -> Tensor:
    given = Arguments(*arguments)
    if given.input.is_meta:
        _check_that_all_are_meta(given)
        return torchvision_op.output_like(*arguments)
    if not state.installed:
        overload = torchvision_op.overload(FORWARD)
        output: Tensor = torch_dispatcher.call_device_kernel(overload, arguments)
        return output
    return path.from_kernel(_request(given, in_kernel=True))


def _backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    given = Arguments(*arguments)
    if given.input.is_meta:
        _check_that_all_are_meta(given)
        return torchvision_op.gradients_like(grad, *arguments)
    if not state.installed:
        overload = torchvision_op.overload(BACKWARD)
        return tuple(torch_dispatcher.call_device_kernel(overload, (grad, *arguments)))
    return tuple(_gradients(given, grad))


def _gradients(given: Arguments, grad: Tensor) -> Operands:
    """The operator gives all five, even one for the dummy that stands for no mask."""
    call = _request(given, in_kernel=True).call
    assert isinstance(call, ConvCall)
    # A bias of another dtype is added after the call, and may have promoted the output.
    is_bias_outside = call.bias is None
    call_grad = grad.to(call.input.dtype) if is_bias_outside else grad
    check_like("grad", call_grad, call.input, call.output_shape)
    found = execute_backward(call, tensor_kinds.materialised(call_grad), differentiable(call))

    bias_grad = grad.sum(dim=(0, 2, 3)).to(given.bias.dtype) if is_bias_outside else found["bias"]
    if given.bias.dim() != 1:
        bias_grad = bias_grad.reshape(given.bias.shape)
    mask_grad = torch.zeros_like(given.mask) if call.mask is None else found["mask"]
    return Operands(found["input"], found["weight"], found["offset"], mask_grad, bias_grad)


def _check_that_all_are_meta(given: Arguments) -> None:
    """Meta and fake tensors only ask for shapes. One among real tensors is an error."""
    check_tensors(Operands._fields, given.operands)


def _request(given: Arguments, in_kernel: bool) -> Request:
    """Validates the call. The operator takes fewer forms than our function, and more arguments."""
    if given.input.dim() == 3:
        raise RuntimeError(
            f"input must have 4 dimensions, got shape {tuple(given.input.shape)}. Only "
            f"deform_compat.deform_conv2d takes unbatched tensors, not torchvision's operator."
        )
    request = make_request(CONV, given.tensors, given.options(state.settings.fast), in_kernel)
    assert isinstance(request.call, ConvCall)
    stated = (given.groups, given.offset_groups)
    implied = (request.call.groups, request.call.offset_groups)
    if stated != implied:
        raise RuntimeError(
            f"groups and offset_groups are {stated}, but the shapes "
            f"of input, weight and offset imply {implied}"
        )
    return request
