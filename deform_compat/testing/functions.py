"""Each operator's float64 reference, and an assertion against it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from deform_compat.checking.comparison import compare, crop_grad, mismatch
from deform_compat.core.private import autocast_off
from deform_compat.dispatch.explain import read_call
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.dispatch.higher_derivatives import aliases
from deform_compat.dispatch.request import new_request
from deform_compat.dispatch.routing import choose, load_backend
from deform_compat.operators.base import Role, whole
from deform_compat.settings import state

_Function = TypeVar("_Function", bound=Callable[..., Tensor])


def reference_of(function: _Function) -> _Function:
    operator, signature = FUNCTIONS[function], inspect.signature(function)

    def reference(*args: Any, **kwargs: Any) -> Tensor:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        tensors, options = operator.bind(bound.arguments)
        exact = [
            (t.cpu() if role is Role.INDEX else t.cpu().double()) if isinstance(t, Tensor) else t
            for t, role in zip(tensors, operator.roles.values())
        ]
        with autocast_off():
            request = new_request(operator, operator.tensors_type(*exact), options)
            return request.finish(operator.reference(request.call))

    reference.__name__ = reference.__qualname__ = operator.name.replace("deform", "reference")
    reference.__module__ = "deform_compat.testing"
    reference.__doc__ = f"``{operator.name}`` in float64 on the CPU. Differentiable."
    vars(reference)["__signature__"] = signature
    return reference  # type: ignore[return-value]


def assert_matches_reference(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> None:
    """Calls ``function`` and compares the result with the reference, within its dtype's tolerance.

    The gradient of each argument that requires one is compared too; no ``.grad`` changes.

    Args:
        function: takes the arguments of one of the operators' functions.
    """
    __tracebackhide__ = True  # for pytest
    args, kwargs = tuple(aliases(args)), dict(zip(kwargs, aliases(kwargs.values())))
    request, given = read_call(function, args, kwargs)
    if not all(t is None or t.detach().cpu().isfinite().all() for t in given):
        raise ValueError("assert_matches_reference needs finite tensors, but got NaN or infinity")
    counted = dict(state.counts)
    output = function(*args, **kwargs)
    is_ours = state.counts != counted
    shape = tuple(request.finish(request.call.input.new_empty(request.call.output_shape)).shape)
    if output.shape != shape:
        raise AssertionError(f"the output has shape {tuple(output.shape)}, expected {shape}")
    name = getattr(function, "__name__", "the function")
    if output.numel() and (problem := _compare(name, request.call, given, output, is_ours)):
        raise AssertionError(problem)


def _compare(name: str, call: Any, given: Any, output: Tensor, is_ours: bool) -> str | None:
    operator = call.operator
    tensors = {k: tensor for k, tensor in zip(operator.names, given) if tensor is not None}
    wanted = {k: t for k, t in tensors.items() if t.requires_grad and torch.is_grad_enabled()}
    route = choose(call._replace(training=bool(wanted)), state.settings.backend)
    backend = load_backend(operator, route.backend)
    rounding = backend.rounding(call)
    if not is_ours:  # as torchvision and grid_sample do
        rounding = rounding._replace(positions=True)
    uncast = {k: _in_ranks_of(t.detach(), getattr(call, k)) for k, t in tensors.items()}
    call = backend.declared(call)._replace(**uncast)
    if output.dtype not in [t.dtype for k, t in tensors.items() if k in operator.data_names]:
        return f"the output is {output.dtype}, expected the input's {call.input.dtype}"
    output = output.reshape(call.output_shape)
    grad = crop_grad(call, whole(call)).to(output.dtype) if wanted else None
    found = torch.autograd.grad(output, list(wanted.values()), grad) if wanted else ()
    results = {"output": output} | {k: g.reshape(uncast[k].shape) for k, g in zip(wanted, found)}
    with autocast_off():
        return mismatch(name, call, compare(call, results, grad, rounding))


def _in_ranks_of(given: Tensor, normalized: Tensor | None) -> Tensor:
    """That may have been padded too, or left to the epilogue."""
    if normalized is None:
        return given
    if normalized.numel() == given.numel():
        return given.reshape(normalized.shape)
    return given if given.dim() == normalized.dim() else given.unsqueeze(0)
