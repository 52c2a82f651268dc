"""The kernel's ways to multiply in bfloat16, of which a processor uses one."""

import math

import pytest
import torch
from hypothesis import given

import deform_compat
from deform_compat.cpu import conv
from deform_compat.cpu.conv_job import problem_of
from deform_compat.cpu.library import library
from deform_compat.cpu.plan import Method, backward_plan, forward_plan
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import assert_matches_reference, assert_same_bits, ran_on, run
from tests.support.parity.strategies import convolutions


@pytest.fixture(
    autouse=True,
    params=[Method.COLUMNS, Method.BFLOAT16_PAIRS, Method.PAIRS_ON_AMX],
    ids=lambda method: method.name,
)
def method(request, monkeypatch):
    chosen = request.param
    if chosen == Method.PAIRS_ON_AMX:
        request.getfixturevalue("amx")
    # A processor that has one method also has those before it.
    elif chosen > conv.bfloat16_method(library()):
        pytest.skip(f"this processor does not use the instructions of {chosen.name}")
    monkeypatch.setattr(conv, "bfloat16_method", lambda kernel: chosen)
    deform_compat.patch(backend="cpu")
    return chosen


def layer(method, **options):
    call = random_conv(**options, dtype=torch.bfloat16)
    assert forward_plan(problem_of(call), method).method == method
    return call


@pytest.mark.parametrize("method", [Method.PAIRS_ON_AMX], indirect=True, ids=["PAIRS_ON_AMX"])
def test_the_emulator_does_every_product(method, amx, use_threads):
    if amx is None:
        pytest.skip("this processor has the real unit")
    use_threads(1)
    sizes = {"in_channels": 32, "out_channels": 48, "size": (8, 8)}
    call = layer(method, **sizes, batch=1, kernel=1, padding=0)
    run(call)  # The probe may come first, with products of its own.
    before = amx.products
    assert_matches_reference(call, "cpu")
    # One instruction takes 16 outputs, 16 pixels and all 32 channels.
    assert amx.products - before == (48 // 16) * (64 // 16)


@pytest.mark.parametrize("outputs", [1, 15, 16, 17, 33, 72])
@pytest.mark.parametrize(("channels", "kernel"), [(2, 1), (34, 1), (8, 7), (96, 3)])
def test_every_edge_of_the_product(method, outputs, channels, kernel):
    sizes = {"in_channels": channels, "out_channels": outputs, "size": (9, 13)}
    assert_matches_reference(layer(method, **sizes, kernel=kernel, padding=kernel // 2), "cpu")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("size", [(1, 1), (9, 13), (10, 20)])
@pytest.mark.parametrize(
    ("channels", "outputs", "groups", "offset_groups"),
    [
        (3, 32, 1, 1),
        (64, 34, 1, 8),
        (128, 68, 2, 1),
        (8, 40, 8, 1),
        (32, 144, 16, 2),
        (4, 700, 1, 2),
    ],
)
def test_the_backward_pairs_outputs_and_pixels(
    method, use_threads, threads, size, channels, outputs, groups, offset_groups
):
    use_threads(threads)
    options = {"batch": 1, "size": size, "padding": 1, "dtype": torch.bfloat16}
    call = random_conv(channels, outputs, groups, offset_groups, **options)
    chosen = backward_plan(problem_of(call), may_mix_groups=True, preferred=method).method
    assert chosen == (method if method == Method.BFLOAT16_PAIRS else Method.COLUMNS)
    assert_matches_reference(call, "cpu")


def test_a_volume(method):
    call = layer(
        method, rank=3, batch=1, in_channels=16, out_channels=32, size=(3, 4, 5), padding=1
    )
    assert_matches_reference(call, "cpu")


def test_a_nan_gradient_stays_with_its_own_output(method):
    call = layer(method, batch=1, in_channels=8, out_channels=32, size=(9, 13), padding=1)
    grad = torch.ones(call.output_shape, dtype=torch.bfloat16)
    grad[0, 5, 4, 4] = math.nan
    found = conv.BACKEND.backward(call, grad, ["weight", "mask"])
    assert found["weight"].isnan().any(dim=1).flatten(1).any(dim=1).nonzero().tolist() == [[5]]
    assert found["mask"].isnan().any(dim=1).nonzero().tolist() == [[0, 4, 4]]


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
