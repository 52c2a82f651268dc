"""Runs a validated call: route it, count it, compute it, verify it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from deform_compat.checking.verify import verify
from deform_compat.core.device import device_of
from deform_compat.core.private import is_profiling
from deform_compat.core.torch_state import (
    hidden_from_dynamo,
    is_capturing,
    traceable_autocast_off,
    viewable,
)
from deform_compat.dispatch import autograd, reporting
from deform_compat.dispatch.record import count, log
from deform_compat.dispatch.routing import backend_for, choose, choose_decomposition, load_backend
from deform_compat.operators.backend import run_backward, run_forward
from deform_compat.operators.base import Call, Gradients, Wanted, requiring_grad
from deform_compat.settings import state

_UNKNOWN: tuple[Any, ...] = (None, None, None, None)
_is_off_the_record = ContextVar("is_off_the_record", default=False)


@contextmanager
def off_the_record() -> Iterator[None]:
    """For calls that we make ourselves. They go to portable, and are not counted or verified."""
    token = _is_off_the_record.set(True)
    try:
        yield
    finally:
        _is_off_the_record.reset(token)


def needs_grad(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and True in [t.requires_grad for t in tensors if t is not None]


def execute(call: Call, training: bool = False, routes: dict[Any, Any] | None = None) -> Tensor:
    """For ordinary tensors. In ``training`` the result joins the autograd graph.

    ``routes`` has the routes that calls of just this kind took, by all else that decided them.
    """
    if _is_off_the_record.get():
        return run_forward(load_backend(call.operator, "portable"), call, keep=False)[0]
    now, settings = state.epoch, state.settings
    if training:
        call = call._replace(training=True)
    conditions = None if routes is None else device_of(call.input).conditions(call.input)
    key = (training, torch.are_deterministic_algorithms_enabled(), conditions)
    epoch, route, backend, prepared = routes.get(key, _UNKNOWN) if routes else _UNKNOWN
    forced = (
        state.observer.backend_for(call, settings.backend) if state.observer else settings.backend
    )
    if epoch != now:
        route = choose(call, forced, may_measure=True)
        backend = backend_for(route.backend, call, forced)
        log(call, route)
        prepared = None
        if routes is not None and conditions is not None:
            prepared = None if training or 0 in call.output_shape else backend.prepared(call)
            routes[key] = now, route, backend, prepared
    count(route)
    stop = state.reporting and reporting.start(call, route.backend, route, backward=False)
    if training:
        output: Tensor = autograd.apply_to_ordinary(backend, forced, call, *call.tensors)
    elif prepared and not is_profiling():
        output = prepared(call)
    else:
        output, _ = run_forward(backend, call, keep=False)
    if stop:
        stop()
    if settings.verify:
        verify(backend, call, output, requiring_grad(call) if training else ())
    if state.observer:
        output = state.observer.see_call(backend, call, output)
    return output


execute_hidden = hidden_from_dynamo(execute)  # for callers that Dynamo may be watching


@hidden_from_dynamo
def execute_backward(call: Call, grad: Tensor, wanted: Wanted) -> Gradients:
    """For a backward that comes without its forward's back end."""
    call, settings = call._replace(training=True), state.settings
    if _is_off_the_record.get():
        return run_backward(load_backend(call.operator, "portable"), call, grad, wanted, ())
    route = choose(call, settings.backend, may_measure=True, backward_for=wanted)
    backend = backend_for(route.backend, call, settings.backend)
    if settings.verify:
        verify(backend, call, None, wanted)
    if needs_grad((grad, *call.tensors)):
        return autograd.differentiable_gradients(backend, call, grad, wanted, ())
    with torch.no_grad():
        return autograd.reported_backward(backend, call, grad, wanted, (), route)


@hidden_from_dynamo
def execute_decomposition(call: Call) -> Tensor:
    """For ``torch.func``, forward-mode autograd, and the modes of lazy devices."""
    route = choose_decomposition(call, state.settings.backend)
    log(call, route)
    count(route)
    is_reported = state.reporting and not is_capturing()
    stop = is_reported and reporting.start(call, route.backend, route, backward=False)
    with traceable_autocast_off(call.input.device.type), ExitStack() as modes:
        if torch.is_inference_mode_enabled():  # where a lazy device can make no view of a weight
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.no_grad())
        output = autograd.differentiable_output(call)
    if stop:
        stop()
    if state.settings.verify:
        verify(load_backend(call.operator, "portable"), call, output)
    return viewable(output)
