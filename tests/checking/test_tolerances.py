"""The pass rule, pinned by literals."""

import math

import pytest
import torch

from deform_compat.checking import tolerances
from deform_compat.checking.comparison import compare, relative_error
from deform_compat.checking.reference import expected_output
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.backend import Rounding
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import tolerance


@pytest.mark.parametrize("operator", list(FUNCTIONS.values()), ids=lambda one: one.short_name)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("reduced", [False, True])
def test_an_error_of_twice_the_tolerance_fails_and_half_passes(operator, dtype, reduced):
    call = operator.sample(dtype=dtype)
    allowed = tolerance(call, Rounding(reduced))
    for share, passes in ((0.5, True), (2, False)):
        output = (expected_output(call) * (1 + share * allowed)).to(dtype)
        (difference,) = compare(call, {"output": output}, None, Rounding(reduced))
        assert (difference.ok, difference.tolerance) == (passes, pytest.approx(allowed, rel=1e-9))


@pytest.mark.parametrize("make", [random_conv, random_aggregate])
def test_it_grows_with_the_image_only_for_a_kernel_that_rounds_positions(make):
    call = make(batch=1, size=(2, 1000))
    assert tolerances.tolerance(call, Rounding(), torch.float32) == 2e-5
    rounded = tolerances.tolerance(call, Rounding(positions=True), torch.float32)
    assert rounded == pytest.approx(4.2e-4)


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
