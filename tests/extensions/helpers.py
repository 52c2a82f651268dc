"""Calls the extensions as their own Python does, and compares the results with the reference."""

import pytest
import torch
from torch.autograd.function import once_differentiable

from deform_compat.dispatch.routing import choose
from deform_compat.operators.draw import random_grad
from tests.support.calls import as_leaves, assert_close_to, has_gradient, ran_on

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="TorchScript was removed")

UNEQUAL = {
    "size": (9, 12),
    "kernel": (2, 3),
    "stride": (1, 2),
    "padding": (2, 1),
    "dilation": (2, 1),
}


def with_zero_edge(call):
    return call._replace(zero_edge=True) if "zero_edge" in call._fields else call


def fast_backend(call):
    name = choose(with_zero_edge(call)._replace(fast=True), None).backend
    assert name != "native"
    return name


def assert_agrees(function, call):
    """``function(call)`` takes the fast order, and has the reference's output and gradients."""
    call, grad = as_leaves(with_zero_edge(call)), random_grad(call)
    with ran_on(fast_backend(call)):
        output = function(call)
        output.backward(grad)
    assert output.dtype == call.input.dtype
    gradients = [None if t is None else t.grad for t in call.tensors]
    assert [g is not None for g in gradients] == has_gradient(call)
    assert_close_to_reference(call, output, grad, gradients)


def assert_close_to_reference(call, output, grad, gradients):
    assert_close_to(with_zero_edge(call), output, grad, gradients)


def window_scalars(call):
    """kernel_h, kernel_w, stride_h and so on."""
    return [number for pair in call.window for number in pair]


def geometry(call):
    channels = call.input.shape[3] // call.groups
    return (*window_scalars(call), call.groups, channels, call.offset_scale)


def packed(call, fill=0.0):
    """DCNv4's offset_mask."""
    parts = [t.unflatten(3, (call.groups, -1)) for t in (call.offset, call.mask)]
    joined = torch.cat(parts, dim=4).flatten(3)
    return torch.nn.functional.pad(joined, (0, -joined.shape[3] % 8), value=fill)


def wrapped(forward, backward):
    """A stand-in for the autograd function that upstream puts around its two entry points."""

    class Wrapper(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.save_for_backward(*tensors)
            return forward(*tensors)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            return tuple(backward(grad, *ctx.saved_tensors))

    return Wrapper


def randomised(module):
    """Offset layers start at zero, which would hide swapped axes."""
    for parameter in module.parameters():
        torch.nn.init.uniform_(parameter, -0.3, 0.3)
    return module
