"""The forward's ways to multiply in bfloat16, of which a processor uses one."""

import math

import pytest
import torch
from hypothesis import given

import deform_compat
from deform_compat.cpu import conv
from deform_compat.cpu.library import library
from deform_compat.cpu.plan import Method, forward_plan
from deform_compat.operators.conv.samples import random_conv
from tests.parity.strategies import convolutions
from tests.support.calls import assert_matches_reference, assert_same_bits, ran_on, run


@pytest.fixture(autouse=True, params=["COLUMNS", "BFLOAT16_PAIRS", "PAIRS_ON_AMX"])
def method(request, monkeypatch):
    chosen = Method[request.param]
    if chosen > conv.bfloat16_method(library()):  # each method's processors have the ones before
        pytest.skip(f"this processor does not use the instructions of {chosen.name}")
    monkeypatch.setattr(conv, "bfloat16_method", lambda kernel: chosen)
    deform_compat.patch(backend="cpu")
    return chosen


def layer(method, **options):
    call = random_conv(**options, dtype=torch.bfloat16)
    assert forward_plan(conv.layer_of(call), method).method == method
    return call


@pytest.mark.parametrize("outputs", [1, 15, 16, 17, 33, 72])
@pytest.mark.parametrize(("channels", "kernel"), [(2, 1), (34, 1), (8, 7), (96, 3)])
def test_every_edge_of_the_product(method, outputs, channels, kernel):
    sizes = {"in_channels": channels, "out_channels": outputs, "size": (9, 13)}
    assert_matches_reference(layer(method, **sizes, kernel=kernel, padding=kernel // 2), "cpu")


def test_random_layers():
    @given(convolutions())
    def matches(options):
        assert_matches_reference(random_conv(**options, dtype=torch.bfloat16), "cpu")

    matches()


@pytest.mark.parametrize("poisoned", ["input", "weight"])
def test_a_nan_stays_in_its_weight_group(method, poisoned):
    call = layer(method, in_channels=18, out_channels=54, groups=3)
    if poisoned == "input":
        call.input[:, 6] = math.nan
    else:
        call.weight[18:36] = math.nan
    with ran_on("cpu"):
        found = run(call).isnan().sum(dim=(0, 2, 3)).nonzero().flatten()
    assert found.tolist() == list(range(18, 36))


def test_the_output_does_not_depend_on_threads_or_on_torchs_own_products(method, use_threads):
    call = layer(method, batch=1, in_channels=64, out_channels=100, size=6)
    square = torch.randn(70, 70).bfloat16()
    with ran_on("cpu", 2):
        use_threads(1)
        expected = run(call)
        use_threads(7)
        product = square @ square
        assert_same_bits(run(call), expected)
    assert_same_bits(square @ square, product)
