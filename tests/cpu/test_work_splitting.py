"""However a call is divided among threads, tiles and runs of images, the numbers stay right."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deform_compat
from deform_compat.cli.benchmarking.contenders import channels_last
from deform_compat.cpu import gather, plan, threads
from deform_compat.cpu.conv_job import problem_of
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.calls import converted
from deform_compat.operators.conv.call import ConvTensors
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.support.calls import (
    assert_matches_reference,
    assert_same_bits,
    ran_on,
    run,
    run_with_gradients,
)
from tests.support.parity.strategies import aggregations, attentions, convolutions
from tests.support.processes import slow

VOLUME = {"rank": 3, "batch": 1, "kernel": (2, 2, 3), "spread": 4.0}
LAYERS = {
    "one-offset-group": {"batch": 1, "in_channels": 128, "out_channels": 24, "size": (17, 19)},
    "few-channels": {"batch": 1, "in_channels": 3, "size": (31, 23)},
    "two-offset-groups": {"in_channels": 192, "offset_groups": 2, "size": 9},
    "thin-offset-groups": {"in_channels": 40, "offset_groups": 5, "size": (12, 13)},
    "one-tile": {"batch": 1, "in_channels": 48, "out_channels": 72, "groups": 3, "size": 5},
    "one-pixel-over": {"batch": 1, "in_channels": 70, "out_channels": 23, "size": 7},
    "two-pixels-over": {"in_channels": 64, "out_channels": 18, "groups": 2, "size": 7},
    "one-pixel-images": {"batch": 37, "size": 1},
    "deep": {"batch": 1, "in_channels": 67, "out_channels": 330, "size": 4},
    "depthwise": {"in_channels": 107, "out_channels": 107, "groups": 107, "size": (9, 12)},
    "wide-depthwise": {"in_channels": 144, "out_channels": 144, "groups": 144, "size": (9, 12)},
    "wide-blocks-of-thin-groups": {"in_channels": 32, "groups": 8, "out_channels": 16, "size": 11},
    "strided-and-dilated": {"in_channels": 32, "size": (40, 37), "stride": 3, "dilation": 4},
    "tall-1x1": {"batch": 1, "size": (130, 70), "kernel": 1, "padding": 0},
    "thin-volume": {**VOLUME, "in_channels": 3, "size": (5, 9, 11)},
    "volume-in-offset-groups": {**VOLUME, "in_channels": 32, "offset_groups": 4, "size": (3, 6, 7)},
    "wide-volume": {**VOLUME, "in_channels": 64, "out_channels": 32, "size": (2, 7, 9)},
    "depthwise-volume": {**VOLUME, "in_channels": 40, "out_channels": 40, "groups": 40},
    "ragged-patches": {**VOLUME, "in_channels": 4, "size": (2, 7, 70)},
    "narrow-volume": {**VOLUME, "batch": 2, "size": (3, 37, 2)},
    "one-voxel-volumes": {**VOLUME, "batch": 37, "size": 1},
}
GATHERS = {
    "one-group": lambda **options: random_aggregate(batch=1, groups=1, size=(23, 21), **options),
    "five-groups": lambda **options: random_aggregate(channels=85, groups=5, size=9, **options),
    "encoder": lambda **options: random_attention(batch=1, queries=None, heads=3, **options),
    "decoder": lambda **options: random_attention(queries=70, depth=32, spread=9.0, **options),
}
each_count = pytest.mark.parametrize("count", [slow(1), slow(2), 7, 64])
each_layout = pytest.mark.parametrize("layout", ["contiguous", "channels_last", "bfloat16"])


@pytest.fixture(autouse=True)
def _on_the_kernel():
    deform_compat.patch(backend="cpu")


@pytest.fixture
def _one_image_at_a_time(monkeypatch):
    monkeypatch.setattr(plan, "_RUN_BYTES", 0)
    monkeypatch.setattr(plan, "_MOST_IMAGES_FOR_THREADS", 2)
    monkeypatch.setattr(gather, "_COPIED_VALUES", 0)
    for planner in (plan.forward_plan, plan.backward_plan):
        planner.cache_clear()
    yield
    for planner in (plan.forward_plan, plan.backward_plan):
        planner.cache_clear()


def gradients_of(call, grad):
    _, gradients = run_with_gradients(call, grad=grad)
    return ConvTensors(*gradients)


def made_in(layout, make, **options):
    call = make(**options, dtype=torch.bfloat16 if layout == "bfloat16" else torch.float32)
    grad = random_grad(call)
    if layout == "channels_last":
        return converted(call, channels_last), channels_last(grad)
    return call, grad


@each_count
@each_layout
@pytest.mark.parametrize("layer", LAYERS)
def test_any_number_of_threads(use_threads, layer, layout, count):
    call, grad = made_in(layout, random_conv, **LAYERS[layer])
    use_threads(count)
    output, _ = assert_matches_reference(call, "cpu", grad=grad)
    assert output.is_contiguous()


@each_count
@each_layout
@pytest.mark.parametrize("layer", GATHERS)
def test_the_other_operators_give_the_same_bits_on_any_threads(use_threads, layer, layout, count):
    call, grad = made_in(layout, GATHERS[layer])
    use_threads(3)
    expected = assert_matches_reference(call, "cpu", grad=grad)
    use_threads(count)
    with ran_on("cpu"):
        assert_same_bits(run_with_gradients(call, grad=grad), expected)


@pytest.mark.parametrize(
    ("size", "spread"), [((70, 45), 30.0), ((9, 10, 35), 4.0)], ids=["image", "volume"]
)
def test_samples_far_from_their_pixels_take_many_rounds(use_threads, size, spread):
    call = random_conv(16, 4, batch=1, rank=len(size), size=size, spread=spread)
    use_threads(3)
    assert plan.backward_plan(problem_of(call), may_mix_groups=False).pixel_parts == 3
    assert_matches_reference(call, "cpu")


@pytest.mark.usefixtures("_one_image_at_a_time")
def test_random_calls_in_several_runs(use_threads):
    @given(convolutions(), aggregations(), attentions(), st.integers(1, 7), st.booleans())
    def matches(convolution, aggregation, attention, count, half):
        use_threads(count)
        dtype = torch.float16 if half else torch.float32
        assert_matches_reference(random_conv(**convolution, dtype=dtype), "cpu")
        assert_matches_reference(random_aggregate(**aggregation, dtype=dtype), "cpu")
        assert_matches_reference(random_attention(**attention, dtype=dtype), "cpu")

    matches()


@pytest.mark.usefixtures("_one_image_at_a_time")
def test_random_volumes_in_several_runs(use_threads):
    @given(convolutions(rank=3), st.integers(1, 7), st.sampled_from([torch.float32, torch.float16]))
    def matches(options, count, dtype):
        use_threads(count)
        assert_matches_reference(random_conv(**options, rank=3, dtype=dtype), "cpu")

    matches()


@pytest.mark.parametrize("pool", [True, False], ids=["torch-pool", "own-threads"])
def test_results_repeat_bit_for_bit(use_threads, monkeypatch, pool):
    use_threads(4)
    calls = [random_conv(**LAYERS[name]) for name in ("few-channels", "one-offset-group")]
    calls.append(random_aggregate(batch=1, groups=1, size=20))
    with ran_on("cpu", 18):
        first = [run_with_gradients(call) for call in calls]
        if not pool:
            monkeypatch.setattr(threads, "_pool_entry_in", lambda process: None)
        for _ in range(5):
            assert_same_bits([run_with_gradients(call) for call in calls], first)


def test_the_output_does_not_depend_on_threads_or_batch(use_threads):
    call = random_conv(batch=5, in_channels=64, out_channels=20, size=(11, 13))
    alone = call._replace(input=call.input[3:4], offset=call.offset[3:4], mask=call.mask[3:4])
    with ran_on("cpu", 2):
        use_threads(1)
        expected = run(alone)
        use_threads(3)
        assert_same_bits(run(call)[3:4], expected)


def test_a_nan_gradient_stays_in_its_weight_group():
    call = random_conv(in_channels=16, out_channels=16, groups=16)
    grad = random_grad(call)
    grad[0, 5, 3, 3] = math.nan
    with ran_on("cpu"):
        gradients = gradients_of(call, grad)
    assert gradients.input.isnan().sum(dim=(0, 2, 3)).nonzero().tolist() == [[5]]
    assert gradients.weight.isnan().sum(dim=(1, 2, 3)).nonzero().tolist() == [[5]]


def test_a_flat_image_with_a_large_mean_keeps_its_offset_gradient():
    call = random_conv(size=12, padding=0, spread=0.4)
    inner = torch.zeros_like(random_grad(call))
    inner[..., 1:-1, 1:-1] = 1
    with ran_on("cpu"):
        gradients = gradients_of(call._replace(input=call.input * 0 + 1e4), inner)
    assert (gradients.offset == 0).all()
