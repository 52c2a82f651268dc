"""The float64 reference, and an assertion against it, for your own tests."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import reference, settings
from deform_compat.core.arguments import as_pair, check_tensors
from deform_compat.core.calls import AggregateCall, ConvCall, tensor_names
from deform_compat.core.torch_state import autocast_off
from deform_compat.core.validation import aggregate_call, make_window
from deform_compat.dispatch.aggregate import deform_aggregate
from deform_compat.dispatch.conv import IntOrPair, deform_conv2d
from deform_compat.dispatch.conv_request import conv_request
from deform_compat.dispatch.excerpts import compare_excerpts, excerpt_grad, whole
from deform_compat.dispatch.routing import choose, load_backend
from deform_compat.dispatch.verify import mismatch
from deform_compat.native.float16 import FLOAT16_ADVICE, is_stock_float16

__all__ = ["assert_matches_reference", "reference_aggregate", "reference_conv2d"]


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
    tensors = _in_float64(input, offset, weight, bias, mask)
    with autocast_off():
        request = conv_request(tensors, stride, padding, dilation, fast=False)
        return request.finish(reference.output(request.call))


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
    options = (kernel_size, stride, padding, dilation, groups, offset_scale, remove_center)
    return reference.output(_aggregate_call(*_in_float64(input, offset, mask), *options))


def assert_matches_reference(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> None:
    """Calls ``function`` and compares the result with the reference, within its dtype's tolerance.

    The gradient of each argument that requires one is compared too; no ``.grad`` changes.

    Args:
        function: takes the arguments of ``deform_conv2d``, or, if ``kernel_size`` is among the
            keywords, those of ``deform_aggregate``.
    """
    __tracebackhide__ = True  # for pytest
    is_conv = "kernel_size" not in kwargs
    # Partial derivatives need their own graph nodes: the offset is often made from the input.
    args = tuple(_alias(value) for value in args)
    kwargs = {name: _alias(value) for name, value in kwargs.items()}
    bound = inspect.signature(deform_conv2d if is_conv else deform_aggregate).bind(*args, **kwargs)
    bound.apply_defaults()
    call = _conv_call(**bound.arguments) if is_conv else _aggregate_call(*bound.arguments.values())
    given = [bound.arguments[name] for name in tensor_names(call)]
    if not all(t is None or t.detach().cpu().isfinite().all() for t in given):
        raise ValueError("assert_matches_reference needs finite tensors, but got NaN or infinity")
    output = function(*args, **kwargs)
    shape = call.output_shape[-given[0].dim() :]
    if output.shape != shape:
        raise AssertionError(f"the output has shape {tuple(output.shape)}, expected {shape}")
    name = getattr(function, "__name__", "the function")
    if output.numel() and (problem := _compare(name, call, given, output)):
        raise AssertionError(problem)


def _compare(name: str, call: Any, given: list[Any], output: Tensor) -> str | None:
    wanted = [t for t in given if t is not None and t.requires_grad and torch.is_grad_enabled()]
    route = choose(call._replace(training=bool(wanted)), settings.current.backend)
    backend = load_backend(call.operator, route.backend)
    advice = f"\n{FLOAT16_ADVICE}" if is_stock_float16(backend, call) else ""
    call = call.with_tensors(_batched(given))._replace(zero_edge=backend.zero_edge(call))
    if output.dtype not in [t.dtype for t in (call.input, *call.tensors[3:4]) if t is not None]:
        return f"the output is {output.dtype}, expected the input's {call.input.dtype}"
    output, excerpts = output.reshape(call.output_shape), whole(call)
    grad = excerpt_grad(call, excerpts).to(output.dtype) if wanted else None
    found = dict(zip(map(id, wanted), torch.autograd.grad(output, wanted, grad) if wanted else ()))
    results = (output.detach(), *_batched([found.get(id(tensor)) for tensor in given]))
    with autocast_off():
        reduced = backend.reduced_precision(call)
        problem = mismatch(name, call, compare_excerpts(call, excerpts, results, grad, reduced))
    return problem and problem + advice


def _batched(tensors: list[Any]) -> list[Any]:
    """In the ranks of a validated call, whose fourth tensor, if any, is a flat bias."""
    return [
        None if t is None else t.detach().reshape(-1 if i == 3 else (1, *t.shape)[-4:])
        for i, t in enumerate(tensors)
    ]


def _alias(value: Any) -> Any:
    return value.view_as(value) if isinstance(value, Tensor) else value


def _in_float64(*values: Any) -> tuple[Any, ...]:
    return tuple(v.cpu().double() if isinstance(v, Tensor) else v for v in values)


def _conv_call(stride: Any, padding: Any, dilation: Any, **tensors: Any) -> ConvCall:
    fast = settings.current.fast
    return conv_request(tuple(tensors.values()), stride, padding, dilation, fast).call


def _aggregate_call(*arguments: Any) -> AggregateCall:
    input, offset, mask, kernel_size, stride, padding, dilation, groups, scale, center = arguments
    check_tensors(("input", "offset", "mask"), (input, offset, mask))
    window = make_window(as_pair("kernel_size", kernel_size, 1), stride, padding, dilation)
    return aggregate_call(input, offset, mask, window, groups, scale, center)
