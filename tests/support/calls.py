"""Runs validated calls through the public functions, as a user would."""

import inspect
from contextlib import contextmanager

import torch

import deform_compat
from deform_compat.checking import reference
from deform_compat.checking.comparison import compare
from deform_compat.dispatch.routing import load_backend
from deform_compat.operators.backend import Rounding
from deform_compat.operators.calls import differentiable
from deform_compat.operators.draw import random_grad

EXACT = Rounding()


def tolerance(call, rounding=EXACT):
    """In literals, so that loosening the product's does not loosen the tests."""
    dtype = call.input.dtype
    if dtype == torch.float64:
        return 1e-10
    if hasattr(call, "spatial_shapes"):
        longest = max(call.spatial_shapes.flatten().tolist())
    else:
        is_rounded = rounding.positions or getattr(call, "offset_scale", 1) not in (1, 2)
        longest = max(call.image_size) if is_rounded else 0
    by_dtype = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[dtype]
    return by_dtype + 4e-7 * longest + (3e-3 if rounding.products else 0)


def run(call, function=None):
    """``function`` stands in for the operator's public function."""
    operator = call.operator
    public = getattr(deform_compat, operator.name)
    named = call.tensors._asdict() | operator.options_of(call)._asdict()
    parameters = inspect.signature(public).parameters.values()
    positional = [named[p.name] for p in parameters if p.kind != p.KEYWORD_ONLY]
    keywords = {p.name: named[p.name] for p in parameters if p.kind == p.KEYWORD_ONLY}
    return (function or public)(*positional, **keywords)


def has_gradient(call):
    return [name in differentiable(call) for name in call.operator.names]


def expected_results(call, grad):
    """The reference's output, and then its gradient or None for each tensor."""
    found = reference.expected_results(call, grad)
    return [found.get(name) for name in ("output", *call.operator.names)]


def as_leaves(call, wanted=None):
    wanted = wanted or has_gradient(call)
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
    for tensor, gradient, want in zip(call.tensors, gradients, wanted or has_gradient(call)):
        assert (gradient is not None) == (tensor is not None and want)
    implementation = load_backend(call.operator, backend)
    assert_close_to(
        implementation.with_own_edge_rule(call),
        output,
        grad,
        gradients,
        implementation.rounding(call),
    )
    return output, gradients


def assert_close_to(call, output, grad, gradients, rounding=EXACT):
    """To the reference."""
    named = zip(("output", *call.operator.names), (output, *gradients))
    differences = compare(call, {k: t for k, t in named if t is not None}, grad, rounding)
    assert len(differences) == sum(t is not None and t.numel() > 0 for t in (output, *gradients))
    assert not [str(d) for d in differences if not d.error <= tolerance(call, rounding)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
