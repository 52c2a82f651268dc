"""Runs a validated call: route it, count it, compute it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from deform_compat.core import settings
from deform_compat.core.calls import Call, Tensors
from deform_compat.core.torch_state import hidden_from_dynamo, is_autocast_enabled, is_compiling
from deform_compat.dispatch.autograd import forward_with_autograd
from deform_compat.dispatch.kernels import run_backward, run_forward
from deform_compat.dispatch.record import record
from deform_compat.dispatch.routing import choose, choose_differentiable, load_backend
from deform_compat.dispatch.verify import verify
from deform_compat.portable.differentiable import differentiable_form


def needs_grad(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and True in [t.requires_grad for t in tensors if t is not None]


@hidden_from_dynamo
def execute(call: Call) -> Tensor:
    """For plain tensors. The result joins the autograd graph if ``call.training``."""
    active = settings.current
    route = choose(call, active.backend)
    backend = load_backend(call.operator, route.backend)
    record(call, route)
    if call.training:
        output = forward_with_autograd(backend, call, active.backend)
    else:
        output = run_forward(backend, call, keep=False)[0]
    if active.verify:
        wanted = [call.training and t is not None and t.requires_grad for t in call.tensors]
        verify(backend, call, output, wanted)
    return output


@hidden_from_dynamo
def execute_backward(call: Call, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
    """For callers with their own autograd: compiled graphs and the extensions' functions."""
    call = call._replace(training=True)
    backend = load_backend(call.operator, choose(call, settings.current.backend).backend)
    if settings.current.verify:
        verify(backend, call, None, wanted)
    with torch.no_grad():
        return run_backward(backend, call, grad, wanted, kept=None)


def execute_differentiable(call: Call) -> Tensor:
    """For ``torch.func`` and forward-mode autograd."""
    if is_compiling():
        return decomposed(call)
    record(call, choose_differentiable(call, settings.current.backend))
    output = decomposed(call)
    if settings.current.verify:
        verify(load_backend(call.operator, "portable"), call, output)
    return output


def decomposed(call: Call) -> Tensor:
    """The call as plain operators, in a way that graph capture can record."""
    device = call.input.device.type
    with torch.autocast(device, enabled=False) if is_autocast_enabled(device) else nullcontext():
        return differentiable_form(call)
