"""The pass rule, pinned by literals."""

import math

import pytest
import torch

from deform_compat.checking.comparison import compare, relative_error
from deform_compat.checking.reference import expected_output
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import tolerance


@pytest.mark.parametrize("operator", list(FUNCTIONS.values()), ids=lambda one: one.short_name)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("reduced", [False, True])
def test_an_error_of_twice_the_tolerance_fails_and_half_passes(operator, dtype, reduced):
    call = operator.sample(dtype=dtype)
    allowed = tolerance(call, reduced)
    for share, passes in ((0.5, True), (2, False)):
        output = (expected_output(call) * (1 + share * allowed)).to(dtype)
        (difference,) = compare(call, (output,), None, reduced)
        assert (difference.ok, difference.tolerance) == (passes, pytest.approx(allowed, rel=1e-9))


def test_it_grows_with_the_image():
    call = random_conv(batch=1, size=(2, 1000))
    assert call.operator.tolerance(call) == pytest.approx(4.2e-4)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (math.nan, 1, math.inf),
        (1, math.nan, math.inf),
        (math.inf, 1, math.inf),
        (math.nan, math.nan, 0),
    ],
)
def test_nan_and_infinity_must_match_in_place(actual, expected, error):
    assert relative_error(torch.tensor([2.0, actual]), torch.tensor([2.0, expected])) == error
