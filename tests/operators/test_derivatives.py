"""Second derivatives, forward mode and ``torch.func``, which torchvision refuses or gets wrong."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import deform_compat
from deform_compat.checking import reference
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.support.calls import as_leaves, ran_on, run
from tests.support.ways import attribute, each_way, early_name

CALL = random_conv(batch=1, in_channels=2, out_channels=2, size=(3, 4), dtype=torch.float64)
EVERY = tuple(range(5))


def of_tensors(way):
    return lambda *tensors: run(CALL.with_tensors(tensors), way)


def expected(*tensors):
    return reference.expected_output(CALL.with_tensors(tensors))


def loss(function):
    return lambda *tensors: function(*tensors).square().sum()


def dual(function):
    with forward_ad.dual_level():
        output = function(*(forward_ad.make_dual(t, t.flip(-1)) for t in CALL.tensors))
        return forward_ad.unpack_dual(output).tangent


def stacked(tensor):
    return torch.stack([tensor, tensor * 0.7])


TRANSFORMS = {
    "grad": lambda f: func.grad(loss(f), EVERY)(*CALL.tensors),
    "vjp": lambda f: func.vjp(f, *CALL.tensors)[1](random_grad(CALL)),
    "jacrev": lambda f: func.jacrev(f, EVERY)(*CALL.tensors),
    "jvp": lambda f: func.jvp(f, CALL.tensors, tuple(t.flip(-1) for t in CALL.tensors)),
    "jacfwd": lambda f: func.jacfwd(f, (1, 4))(*CALL.tensors),
    "hessian": lambda f: func.hessian(loss(f), 2)(*CALL.tensors),
    "vmap(grad)": lambda f: func.vmap(func.grad(loss(f), EVERY))(*map(stacked, CALL.tensors)),
    "grad(vmap)": lambda f: func.grad(loss(func.vmap(f)), EVERY)(*map(stacked, CALL.tensors)),
    "dual tensors": dual,
}


@each_way
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_transforms(way, backend, transform):
    actual = transform(of_tensors(way))
    assert set(deform_compat.stats()) == {"portable"}
    torch.testing.assert_close(actual, transform(expected))


@pytest.mark.parametrize("way", [attribute, early_name])
def test_gradgradcheck(way, backend):
    leaves = as_leaves(CALL).tensors
    assert torch.autograd.gradgradcheck(of_tensors(way), leaves, fast_mode=True)
    assert set(deform_compat.stats()) == {backend}


@each_way
def test_a_gradient_penalty_when_the_offset_comes_from_the_input(way, backend):
    def penalty(function):
        input, offset, *rest = leaves = as_leaves(CALL).tensors
        output = function(input, offset * input.mean(1, keepdim=True), *rest)
        (slope,) = torch.autograd.grad(output.square().sum(), input, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), leaves)

    with ran_on(backend):
        actual = penalty(of_tensors(way))
    torch.testing.assert_close(actual, penalty(expected))


def test_third_derivatives(backend):
    def third(function):
        leaves = as_leaves(CALL).tensors
        value = function(*leaves).square().sum()
        for _ in range(3):
            gradients = torch.autograd.grad(value, leaves, create_graph=True)
            value = sum(gradient.square().mean() for gradient in gradients)
        return gradients

    torch.testing.assert_close(third(of_tensors(attribute)), third(expected))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_vectorised_jacobian(backend):
    jacobian = torch.autograd.functional.jacobian
    with ran_on(backend):
        actual = jacobian(of_tensors(attribute), CALL.tensors, vectorize=True)
    torch.testing.assert_close(actual, jacobian(expected, CALL.tensors))
