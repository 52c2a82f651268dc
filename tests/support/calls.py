"""Runs validated calls through the public functions, as a user would."""

from contextlib import contextmanager

import torch

import deform_compat
from deform_compat.core.calls import ConvCall
from deform_compat.core.comparison import compare
from deform_compat.core.samples import random_grad
from deform_compat.dispatch.routing import load_backend


def run(call, function=None):
    """``function`` stands in for ``deform_compat.deform_conv2d``."""
    kernel, stride, padding, dilation = call.window
    if isinstance(call, ConvCall):
        function = function or deform_compat.deform_conv2d
        return function(*call.tensors[:4], stride, padding, dilation, call.mask)
    return deform_compat.deform_aggregate(
        *call.tensors,
        kernel_size=kernel,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=call.groups,
        offset_scale=call.offset_scale,
        remove_center=call.remove_center,
    )


def as_leaves(call, wanted=None):
    wanted = wanted or [True] * len(call.tensors)
    return call.with_tensors(
        [t if t is None else t.detach().requires_grad_(w) for t, w in zip(call.tensors, wanted)]
    )


def run_with_gradients(call, function=None, grad=None, wanted=None):
    call = as_leaves(call, wanted)
    output = run(call, function)
    output.backward(random_grad(call) if grad is None else grad)
    return output.detach(), tuple(t if t is None else t.grad for t in call.tensors)


@contextmanager
def ran_on(backend, calls=1):
    """Asserts that the block made this many calls, all on this back end."""
    before = deform_compat.stats()
    yield
    made = {name: n - before.get(name, 0) for name, n in deform_compat.stats().items()}
    assert {name: n for name, n in made.items() if n} == {backend: calls}


def assert_matches_reference(call, backend, function=None, grad=None, wanted=None):
    """Under the patch in force: the route, dtypes, output and gradients."""
    grad = random_grad(call) if grad is None else grad
    with ran_on(backend):
        output, gradients = run_with_gradients(call, function, grad, wanted)
    assert (output.dtype, output.device) == (call.input.dtype, call.input.device)
    assert output.is_contiguous()
    for tensor, gradient, want in zip(call.tensors, gradients, wanted or [True] * 5):
        assert (gradient is not None) == (tensor is not None and want)
    implementation = load_backend(call.operator, backend)
    declared = call._replace(zero_edge=implementation.zero_edge(call))
    reduced = implementation.reduced_precision(call)
    wrong = [str(d) for d in compare(declared, output, grad, gradients, reduced) if not d.ok]
    assert not wrong
    return output, gradients


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
