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
# jvp wants its primals and tangents in the same kind of tuple.
TENSORS = tuple(CALL.tensors)
TANGENTS = tuple(tensor.flip(-1) for tensor in TENSORS)
STACKED = tuple(torch.stack([tensor, tensor * 0.7]) for tensor in TENSORS)  # For vmap.
# The tensors' places among a function's arguments.
INPUT, OFFSET, WEIGHT, BIAS, MASK = range(5)
EVERY = (INPUT, OFFSET, WEIGHT, BIAS, MASK)


def of_tensors(way):
    return lambda *tensors: run(CALL.with_tensors(tensors), way)


def expected(*tensors):
    return reference.expected_output(CALL.with_tensors(tensors))


def loss(function):
    return lambda *tensors: function(*tensors).square().sum()


def dual(function):
    with forward_ad.dual_level():
        duals = [
            forward_ad.make_dual(tensor, tangent) for tensor, tangent in zip(TENSORS, TANGENTS)
        ]
        return forward_ad.unpack_dual(function(*duals)).tangent


def vjp(function):
    _, pull_back = func.vjp(function, *TENSORS)
    return pull_back(random_grad(CALL))


TRANSFORMS = {
    "grad": lambda function: func.grad(loss(function), EVERY)(*TENSORS),
    "vjp": vjp,
    "jacrev": lambda function: func.jacrev(function, EVERY)(*TENSORS),
    "jvp": lambda function: func.jvp(function, TENSORS, TANGENTS),
    "jacfwd": lambda function: func.jacfwd(function, (OFFSET, MASK))(*TENSORS),
    "hessian": lambda function: func.hessian(loss(function), WEIGHT)(*TENSORS),
    "vmap(grad)": lambda function: func.vmap(func.grad(loss(function), EVERY))(*STACKED),
    "grad(vmap)": lambda function: func.grad(loss(func.vmap(function)), EVERY)(*STACKED),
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
        leaves = as_leaves(CALL).tensors
        offset = leaves.offset * leaves.input.mean(1, keepdim=True)
        output = function(*leaves._replace(offset=offset))
        (slope,) = torch.autograd.grad(output.square().sum(), leaves.input, create_graph=True)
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
        actual = jacobian(of_tensors(attribute), TENSORS, vectorize=True)
    torch.testing.assert_close(actual, jacobian(expected, TENSORS))
