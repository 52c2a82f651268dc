"""Training in deterministic mode, with blocks and warps in one order after another."""

import math

import pytest
import torch

import deform_compat
from deform_compat.checking.comparison import relative_error
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.call import AttentionTensors
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.calls import input_of
from deform_compat.operators.conv import CONV1D, CONV3D
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.cuda.on_emulator import DTYPES, ON_EMULATOR
from tests.cuda.suite import AGGREGATE_TILINGS, ATTENTION_TILINGS, CONV_TILINGS
from tests.cuda.support import deterministic_mode
from tests.support.calls import assert_matches_reference, assert_same_bits, run_with_gradients
from tests.support.processes import slow

pytestmark = ON_EMULATOR
TILINGS = {
    random_conv: CONV_TILINGS,
    random_aggregate: AGGREGATE_TILINGS,
    random_attention: ATTENTION_TILINGS,
}


@pytest.fixture(autouse=True)
def _forced():
    deform_compat.patch(backend="triton")


def gradients_in_order(gpu, call, seed):
    gpu.seed = seed
    _, gradients = assert_matches_reference(call, "triton")
    return gradients


def assert_repeats(gpu, call):
    with deterministic_mode():
        first = gradients_in_order(gpu, call, seed=0)
    with deterministic_mode(warn_only=True):
        for seed in (1, 2):
            assert_same_bits(gradients_in_order(gpu, call, seed), first)


@pytest.mark.parametrize("random_call", TILINGS)
def test_the_order_changes_the_bits_in_any_other_mode(gpu, random_call):
    sizes = {"queries": 99} if random_call is random_attention else {}
    call = random_call(**sizes)
    one, other = (input_of(gradients_in_order(gpu, call, seed)) for seed in (0, 1))
    assert not torch.equal(one, other)
    assert_repeats(gpu, call)


@pytest.mark.parametrize(
    ("random_call", "layer"),
    [
        # In these, several runs of channels have a share in each offset's gradient.
        (random_call, layer) if layer == "padded-runs" else slow(random_call, layer)
        for random_call, layers in TILINGS.items()
        for layer in layers
    ],
)
def test_each_tiling_repeats(gpu, random_call, layer):
    assert_repeats(gpu, random_call(**TILINGS[random_call][layer]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("random_call", TILINGS)
def test_half_types_repeat(gpu, random_call, dtype):
    assert_repeats(gpu, random_call(dtype=dtype))


@pytest.mark.slow
@pytest.mark.parametrize("operator", [CONV1D, CONV3D], ids=lambda operator: operator.short_name)
def test_other_ranks_repeat(gpu, operator):
    assert_repeats(gpu, operator.sample(kernel=2, in_channels=40))


@pytest.mark.parametrize("size", [1e-30, 1e30, math.inf, math.nan])
def test_the_sums_take_any_magnitude(size):
    call = random_attention()
    grad = random_grad(call) * (size if math.isfinite(size) else 1)
    grad[0, 0, 0] = size
    _, expected = run_with_gradients(call, grad=grad)
    with deterministic_mode():
        _, found = run_with_gradients(call, grad=grad)
    assert relative_error(AttentionTensors(*found).value, AttentionTensors(*expected).value) < 1e-6
