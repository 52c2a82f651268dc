"""Runs a validated call: routes it, counts it, computes it, and verifies it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from deform_compat.checking.verify import verify
from deform_compat.core.private import is_profiling
from deform_compat.core.tensor_kinds import viewable
from deform_compat.core.torch_state import hidden_from_dynamo, is_capturing, traceable_autocast_off
from deform_compat.dispatch import higher_derivatives, reporting
from deform_compat.dispatch.autograd import Deformable
from deform_compat.dispatch.autotune import measure_rivals
from deform_compat.dispatch.counts import count, log
from deform_compat.dispatch.decision import decide
from deform_compat.dispatch.repeats import Repeat
from deform_compat.dispatch.routing import backend_for, choose, choose_decomposition, load_backend
from deform_compat.operators.backend import run_backward, run_forward
from deform_compat.operators.base import Call, Gradients, Wanted
from deform_compat.operators.calls import requiring_grad
from deform_compat.settings import state

_is_off_the_record = ContextVar("is_off_the_record", default=False)


def execute(call: Call, training: bool = False, repeat: Repeat | None = None) -> Tensor:
    """The output of a call on ordinary tensors.

    Args:
        training: the output must join the autograd graph.
        repeat: what is known of such calls, if one has come before.
    """
    if _is_off_the_record.get():
        output, _ = run_forward(load_backend(call.operator, "portable"), call, keep=False)
        return output
    if training:
        call = call._replace(training=True)

    settings = state.settings  # It is read once, since another thread may patch meanwhile.
    forced = settings.backend  # The back end that the user asked for, if any.
    if state.observer:
        forced = state.observer.backend_for(call, forced)
    decision = decide(call, forced) if repeat is None else repeat.decision(call, settings, forced)
    route = decision.route
    backend = decision.backend
    count(route)

    stop_clock = reporting.start(call, route.backend, route, backward=False)
    if training:
        output = Deformable.apply(backend, forced, call, *call.tensors)
    elif decision.prepared is not None and not is_profiling():  # A profile would not show it.
        output = decision.prepared(call)
    else:
        output, _ = run_forward(backend, call, keep=False)
    if stop_clock is not None:
        stop_clock()

    if settings.verify:
        verify(backend, call, output, requiring_grad(call) if training else ())
    if state.observer:
        output = state.observer.see_call(backend, call, output)
    return output


# For callers that Dynamo may be watching. The others skip the wrapper, to save its overhead.
execute_hidden = hidden_from_dynamo(execute)


@hidden_from_dynamo
def execute_backward(call: Call, grad: Tensor, wanted: Wanted) -> Gradients:
    """For a backward that comes without its forward, from a graph or from an extension's caller."""
    call = call._replace(training=True)
    if _is_off_the_record.get():
        return run_backward(load_backend(call.operator, "portable"), call, grad, wanted, kept=())
    settings = state.settings
    if not settings.backend:
        measure_rivals(call, backward_for=wanted)
    route = choose(call, settings.backend, backward_alone=True)
    backend = backend_for(route.backend, call, settings.backend)
    if settings.verify:
        verify(backend, call, None, wanted)
    if needs_grad((grad, *call.tensors)):
        return higher_derivatives.differentiable_gradients(backend, call, grad, wanted, kept=())
    with torch.no_grad():
        return reporting.run_reported_backward(backend, call, grad, wanted, kept=(), route=route)


@hidden_from_dynamo
def execute_decomposition(call: Call) -> Tensor:
    """For ``torch.func``, forward-mode autograd, and the modes of lazy devices."""
    route = choose_decomposition(call, state.settings.backend)
    log(call, route)
    count(route)
    stop_clock = None
    if not is_capturing():
        stop_clock = reporting.start(call, route.backend, route, backward=False)
    with traceable_autocast_off(call.input.device.type), ExitStack() as modes:
        if torch.is_inference_mode_enabled():  # There a lazy device can make no view of a weight.
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.no_grad())
        output = higher_derivatives.differentiable_output(call)
    if stop_clock is not None:
        stop_clock()
    if state.settings.verify:
        verify(load_backend(call.operator, "portable"), call, output)
    return viewable(output)


def needs_grad(tensors: Iterable[Tensor | None]) -> bool:
    """Whether autograd records a call on these tensors."""
    if not torch.is_grad_enabled():
        return False
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


@contextmanager
def off_the_record() -> Iterator[None]:
    """For calls that we make ourselves. They go to portable, and are not counted or verified."""
    token = _is_off_the_record.set(True)
    try:
        yield
    finally:
        _is_off_the_record.reset(token)
