"""Calls outside the kernel's limits get reasons, and run on portable."""

import pytest
import torch

import deform_compat
from deform_compat.operators.conv.samples import random_conv
from tests.npu.shapes import unallocated_call
from tests.support.calls import as_leaves, assert_matches_reference, ran_on, run

pytestmark = pytest.mark.stand_in("npu")


def why_not_npu(call):
    route = run(call, deform_compat.explain)
    assert route.backend == "portable"
    return "; ".join(route.declined["npu"])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": torch.float64}, "no float64"),
        ({"kernel": (1, 64), "size": (1, 64), "padding": 0}, "kernel of at most 63"),
        ({"stride": (64, 1)}, "stride of at most 63"),
        ({"padding": (0, 256), "stride": 60}, "padding of at most 255"),
        ({"dilation": 256, "kernel": 1}, "dilation of at most 255"),
        ({"size": 2, "stride": 2, "padding": 0}, "larger than the padded input"),
        ({"in_channels": 7282, "out_channels": 1, "size": 1}, "65535 weights per output"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_sends_the_call_to_portable(chip, options, reason):
    call = random_conv(device="npu", **options)
    assert reason in why_not_npu(call)
    assert_matches_reference(call, "portable")
    assert chip.launches == []


def test_a_call_just_inside_the_limits_stays(chip):
    assert_matches_reference(random_conv(device="npu", in_channels=7281, size=1, batch=1), "npu")
    assert_matches_reference(random_conv(device="npu", size=1, stride=63), "npu")


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ({"kernel": 47}, "at most 2048 kernel taps, got 2209"),
        ({"channels": 1, "kernel": 1, "size": (2**16, 2**15)}, "32-bit"),
        ({"channels": 256, "size": (1000, 1000)}, "32-bit"),
    ],
)
def test_huge_calls_are_declined(chip, shape, reason):
    assert reason in why_not_npu(unallocated_call(**shape))


@pytest.mark.parametrize("size", [(2, 0), (0, 2)])
def test_a_map_that_is_all_padding_never_reaches_the_chip(chip, size):
    assert_matches_reference(random_conv(device="npu", size=size, padding=2), "portable")
    assert chip.launches == []


@pytest.mark.parametrize("empty", ["batch", "out_channels"])
def test_empty_tensors_never_reach_the_chip(chip, empty):
    call = as_leaves(random_conv(device="npu", **{empty: 0}))
    assert "no empty tensors" in why_not_npu(call)
    with ran_on("portable"):
        output = run(call)
    output.sum().backward()
    assert output.shape == call.output_shape
    assert call.weight.grad.shape == call.weight.shape
    assert chip.launches == []


def test_deterministic_mode_trains_on_portable(chip):
    call = random_conv(device="npu")
    torch.use_deterministic_algorithms(True)
    try:
        assert "not deterministic" in why_not_npu(as_leaves(call))
        assert_matches_reference(call, "portable")
        with ran_on("npu"):
            run(call)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_forced_back_end_raises_with_its_reasons(chip):
    deform_compat.patch(backend="npu")
    with pytest.raises(RuntimeError, match="npu declined: it has no float64 kernel"):
        run(random_conv(device="npu", dtype=torch.float64))


def test_an_npu_without_torch_npus_operators_runs_on_portable():
    call = random_conv(device="npu")
    assert "torch_npu is not loaded" in why_not_npu(call)
    assert_matches_reference(call, "portable")
