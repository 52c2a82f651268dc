"""Without the function, ``explain`` tells the operator from the arguments, even from bad ones."""

import pytest
import torch

import deform_compat
from deform_compat import explain
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.conv import CONV, CONV1D, CONV3D


@pytest.mark.parametrize("operator", [CONV1D, CONV, CONV3D], ids=lambda one: one.short_name)
def test_a_convolution_gets_the_error_of_its_own_rank(operator):
    call = operator.sample(padding=0, kernel=2)
    with pytest.raises(RuntimeError, match="bias has shape"):
        explain(call.input, call.offset, call.weight, torch.zeros(1))


def test_attention_gets_its_own_error_though_its_arguments_fit_a_convolution():
    with pytest.raises(RuntimeError, match=r"locations must have 6 dimensions"):
        explain(*ATTENTION.sample().tensors)


def test_a_weight_of_no_rank_gets_the_error_of_the_2d_convolution():
    call = CONV.sample()
    with pytest.raises(RuntimeError, match="weight must have 4 dimensions"):
        explain(call.input, call.offset, torch.zeros(8, 8))


def test_arguments_that_fit_no_operator():
    with pytest.raises(TypeError, match="missing a required argument: 'offset'"):
        explain(torch.zeros(1))


def test_every_argument_may_be_named():
    call = CONV.sample(padding=0)
    tensors = {"input": call.input, "offset": call.offset, "weight": call.weight}
    assert explain(**tensors).backend == "native"
    assert explain(deform_compat.deform_conv2d, **tensors).backend == "native"
