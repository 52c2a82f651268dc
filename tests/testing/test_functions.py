"""``deform_compat.testing``."""

import inspect
import math
import pickle
import pydoc

import pytest
import torch
from torch.nn import functional

import deform_compat
from deform_compat import deform_aggregate, deform_conv2d, testing
from deform_compat.core.dtypes import FLOAT_DTYPES, dtype_name
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.conv.samples import random_conv
from deform_compat.testing import assert_matches_reference, reference_aggregate, reference_conv2d
from tests.support.calls import as_leaves, ran_on
from tests.support.faults import plant
from tests.support.ways import early_name, needs_torchvision_float16

AGGREGATE = {"kernel_size": 3, "padding": 1, "groups": 2}


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d", "aggregate", "attention"])
def test_a_reference_has_its_operators_signature_and_a_public_name(name):
    reference = getattr(testing, f"reference_{name}")
    function = getattr(deform_compat, f"deform_{name}")
    assert inspect.signature(reference) == inspect.signature(function)
    assert pickle.loads(pickle.dumps(reference)) is reference
    assert reference.__module__ == "deform_compat.testing"


def test_help_lists_every_function_with_its_parameters():
    text = pydoc.render_doc(testing, renderer=pydoc.plaintext)
    functions = dict(inspect.getmembers(testing, inspect.isfunction))
    assert sorted(functions) == testing.__all__
    for name, function in functions.items():
        assert f"{name}(" in text
        assert all(parameter in text for parameter in inspect.signature(function).parameters)


def test_the_reference_convolution_is_conv2d_at_zero_offsets_and_differentiable():
    input, offset, weight, bias, _ = as_leaves(random_conv(spread=0.0, groups=2)).tensors
    actual = reference_conv2d(input, offset, weight, bias, padding="same")
    expected = functional.conv2d(input.double(), weight.double(), bias.double(), 1, 1, 1, 2)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weight) for y in (actual, expected)))


def test_the_reference_aggregate_is_average_pooling_at_zero_offsets():
    input, offset, mask = random_aggregate(spread=0.0, dtype=torch.bfloat16).tensors
    expected = functional.avg_pool2d(input.double().permute(0, 3, 1, 2), 3, 1, 1) * 9
    actual = reference_aggregate(input, offset, torch.ones_like(mask), **AGGREGATE)
    torch.testing.assert_close(actual, expected.permute(0, 2, 3, 1))


def test_the_reference_validates_its_arguments():
    with pytest.raises(RuntimeError, match="offset has height and width"):
        reference_conv2d(*random_conv().tensors[:3])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=dtype_name)
def test_right_results_pass_and_no_grad_changes(dtype):
    deform_compat.patch(backend="portable")
    conv, aggregate = (as_leaves(make(dtype=dtype)) for make in (random_conv, random_aggregate))
    with ran_on("portable", 2):
        assert_matches_reference(deform_conv2d, *conv.tensors[:4], padding=1, mask=conv.mask)
        assert_matches_reference(deform_aggregate, *aggregate.tensors, **AGGREGATE)
    assert all(tensor.grad is None for tensor in conv.tensors + aggregate.tensors)


def test_unbatched_same_padding_autocast_and_a_derived_offset(monkeypatch):
    input, _, weight, bias, _ = as_leaves(random_conv(kernel=2)).tensors
    arguments = (input[0], input[0].bfloat16(), weight, bias.view(1, -1, 1, 1), 1, "same")
    with torch.autocast("cpu"):
        assert_matches_reference(deform_conv2d, *arguments)
        plant(monkeypatch, "deform_conv2d", "native", 0)
        with pytest.raises(AssertionError, match="grad_input is off"):
            assert_matches_reference(deform_conv2d, *arguments)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y * 1.001, "output is off by 0.001"),
        (lambda y: y * math.nan, "output is off by inf"),
        (lambda y: y[:1], "has shape"),
        (lambda y: y.half(), "is torch.float16"),
        (lambda y: y * 2 - y.detach(), "grad_input is off"),
    ],
)
def test_wrong_results_fail(spoil, message):
    def wrong(*args, **kwargs):
        return spoil(deform_conv2d(*args, **kwargs))

    with pytest.raises(AssertionError, match=message):
        assert_matches_reference(wrong, *as_leaves(random_conv()).tensors[:3], padding=1)


@needs_torchvision_float16
def test_torchvision_float16_fails():
    call = random_conv(dtype=torch.float16, size=(1, 300))
    with pytest.raises(AssertionError, match="output is off"):
        assert_matches_reference(early_name, *call.tensors[:3], padding=1)


def test_non_finite_tensors_are_refused():
    input, offset, weight = random_conv().tensors[:3]
    with pytest.raises(ValueError, match="finite"):
        assert_matches_reference(deform_conv2d, input, offset * math.inf, weight, padding=1)
