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
        return forward_with_autograd(backend, call, active.backend)
    return run_forward(backend, call, keep=False)[0]


@hidden_from_dynamo
def execute_backward(call: Call, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
    """For callers with their own autograd: compiled graphs and the extensions' functions."""
    call = call._replace(training=True)
    backend = load_backend(call.operator, choose(call, settings.current.backend).backend)
    with torch.no_grad():
        return run_backward(backend, call, grad, wanted, kept=None)


def execute_differentiable(call: Call) -> Tensor:
    """For ``torch.func`` and forward-mode autograd."""
    if not is_compiling():
        record(call, choose_differentiable(call, settings.current.backend))
    return decomposed(call)


def decomposed(call: Call) -> Tensor:
    """The call as plain operators, in a way that graph capture can record."""
    device = call.input.device.type
    with torch.autocast(device, enabled=False) if is_autocast_enabled(device) else nullcontext():
        return differentiable_form(call)
