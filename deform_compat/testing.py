"""The float64 reference, and an assertion against it, for your own tests."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.checking.comparison import compare, excerpt_grad, mismatch
from deform_compat.core.private import autocast_off
from deform_compat.dispatch.autograd import aliases
from deform_compat.dispatch.functions import FUNCTIONS, IntOrPair
from deform_compat.dispatch.request import Request, new_request
from deform_compat.dispatch.routing import choose, load_backend
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.base import Operator, Role, whole
from deform_compat.operators.conv import CONV
from deform_compat.startup import state

__all__ = [
    "assert_matches_reference",
    "reference_aggregate",
    "reference_attention",
    "reference_conv2d",
]


def reference_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = (1, 1),
    padding: IntOrPair | str = (0, 0),
    dilation: IntOrPair = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """``deform_conv2d`` in float64 on the CPU, from tensors of any device. Differentiable."""
    return _reference(CONV, locals())


def reference_aggregate(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    *,
    kernel_size: IntOrPair,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """``deform_aggregate`` in float64 on the CPU, from tensors of any device. Differentiable."""
    return _reference(AGGREGATE, locals())


def reference_attention(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    *,
    points: Sequence[int] | None = None,
) -> Tensor:
    """``deform_attention`` in float64 on the CPU, from tensors of any device. Differentiable."""
    return _reference(ATTENTION, locals())


def _reference(operator: Operator[Any], named: dict[str, Any]) -> Tensor:
    tensors, options = operator.read(named)
    tensors = tuple(
        (t.cpu() if role is Role.INDEX else t.cpu().double()) if isinstance(t, Tensor) else t
        for t, role in zip(tensors, operator.roles.values())
    )
    with autocast_off():
        request = new_request(operator, tensors, options)
        return request.finish(operator.reference(request.call))


def assert_matches_reference(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> None:
    """Calls ``function`` and compares the result with the reference, within its dtype's tolerance.

    The gradient of each argument that requires one is compared too; no ``.grad`` changes.

    Args:
        function: takes the arguments of one of the operators' functions.
    """
    __tracebackhide__ = True  # for pytest
    args, kwargs = tuple(aliases(args)), dict(zip(kwargs, aliases(kwargs.values())))
    request, given = _read(function, args, kwargs)
    if not all(t is None or t.detach().cpu().isfinite().all() for t in given):
        raise ValueError("assert_matches_reference needs finite tensors, but got NaN or infinity")
    counted = dict(state.counts)
    output = function(*args, **kwargs)
    is_ours = state.counts != counted
    shape = tuple(request.finish(given[0].new_empty(request.call.output_shape)).shape)
    if output.shape != shape:
        raise AssertionError(f"the output has shape {tuple(output.shape)}, expected {shape}")
    name = getattr(function, "__name__", "the function")
    if output.numel() and (problem := _compare(name, request.call, given, output, is_ours)):
        raise AssertionError(problem)


def _read(function: Any, args: Any, kwargs: Any) -> tuple[Request, tuple[Any, ...]]:
    """As a call of the first operator that takes these arguments, with the tensors as given."""
    errors: list[Exception] = []
    for public in [function] if function in list(FUNCTIONS) else FUNCTIONS:
        try:
            bound = inspect.signature(public).bind(*args, **kwargs)
            bound.apply_defaults()
            tensors, options = FUNCTIONS[public].read(bound.arguments)
            return new_request(FUNCTIONS[public], tensors, options), tensors
        except (TypeError, RuntimeError) as error:
            errors.append(error)
    raise max(errors, key=lambda error: isinstance(error, RuntimeError))


def _compare(
    name: str, call: Any, given: tuple[Any, ...], output: Tensor, is_ours: bool
) -> str | None:
    operator = call.operator
    wanted = [t for t in given if t is not None and t.requires_grad and torch.is_grad_enabled()]
    route = choose(call._replace(training=bool(wanted)), state.settings.backend)
    backend = load_backend(operator, route.backend)
    rounding = backend.rounding(call)
    if not is_ours:  # as torchvision and grid_sample do
        rounding = rounding._replace(positions=True)
    tensors = operator.in_call_ranks([None if t is None else t.detach() for t in given])
    call = backend.declared(call).with_tensors(tensors)
    data = [t for t, k in zip(given, operator.names) if t is not None and k in operator.data_names]
    if output.dtype not in [t.dtype for t in data]:
        return f"the output is {output.dtype}, expected the input's {given[0].dtype}"
    output = output.reshape(call.output_shape)
    grad = excerpt_grad(call, whole(call)).to(output.dtype) if wanted else None
    found = dict(zip(map(id, wanted), torch.autograd.grad(output, wanted, grad) if wanted else ()))
    gradients = [
        found[id(t)].reshape(like.shape) if id(t) in found else None
        for t, like in zip(given, tensors)
    ]
    with autocast_off():
        differences = compare(call, (output, *gradients), grad, rounding)
    return mismatch(name, call, differences)
