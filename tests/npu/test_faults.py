"""With a fault planted in the emulator, users still get right results."""

import warnings

import pytest
import torch

import deform_compat
from deform_compat.checking.comparison import measure
from deform_compat.npu.conv import NpuConv
from deform_compat.operators.conv.samples import random_conv
from tests.npu.emulator import BACKWARD, FORWARD
from tests.support.calls import assert_matches_reference, ran_on, run
from tests.support.stand_ins import device

pytestmark = [
    pytest.mark.stand_in("npu"),
    pytest.mark.usefixtures("_fresh_probes"),
    pytest.mark.filterwarnings("error:deform_compat"),
]


def blocks(launch):
    """The offset as [N, 3, G, taps, Ho, Wo]."""
    return launch.offset.unflatten(1, (3, launch.offset_groups, -1))


def with_blocks(launch, blocks):
    return launch._replace(offset=blocks.flatten(1, 3))


def drops_channels_past_the_last_eight(launch):
    channels = launch.input.shape[1]
    kept = torch.arange(channels).view(-1, 1, 1) < channels // 8 * 8
    return launch._replace(input=launch.input * kept)


def uses_the_first_offset_group(launch):
    return with_blocks(launch, blocks(launch)[:, :, :1].expand_as(blocks(launch)))


def mixes_offset_groups_thinner_than_eight(launch):
    is_thin = launch.input.shape[1] // launch.offset_groups % 8 != 0
    return uses_the_first_offset_group(launch) if is_thin else launch


def rejects_1x1(launch):
    if launch.kernel == [1, 1]:
        raise RuntimeError("ksize is out of range")
    return launch


def transposes_oblong_kernels(launch):
    rows, columns = launch.kernel
    turned = launch.weight.transpose(2, 3).reshape(launch.weight.shape)
    return launch if rows == columns else launch._replace(weight=turned)


def ignores_stride(launch):
    return launch._replace(stride=[1] * 4)


def ignores_dilation(launch):
    return launch._replace(dilation=[1] * 4)


def swaps_paddings(launch):
    return launch._replace(padding=launch.padding[::-1])


def shuffles_weight_groups(launch):
    return launch._replace(weight=launch.weight.flip(0)) if launch.groups > 1 else launch


def ignores_stride_with_offset_groups(launch):
    return ignores_stride(launch) if launch.offset_groups > 1 else launch


def loses_samples_at_whole_numbers(launch):
    x, y, mask = blocks(launch).unbind(1)
    return with_blocks(launch, torch.stack([x, y, mask * (x != x.floor())], dim=1))


def swaps_x_and_y(launch):
    return with_blocks(launch, blocks(launch)[:, [1, 0, 2]])


def takes_the_left_hand_derivative(launch):
    return launch._replace(offset=launch.offset - 1e-5)


def plant(chip, fault, where=(FORWARD, BACKWARD)):
    chip.fault = lambda operator, launch: fault(launch) if operator in where else launch


def is_wrong(call):
    try:
        return not all(difference.ok for difference in measure(NpuConv(), call))
    except RuntimeError:
        return True


# A fault, a layer that it spoils, and layers that it leaves alone.
FEATURE_FAULTS = [
    (drops_channels_past_the_last_eight, {"in_channels": 20}, [{"in_channels": 24}]),
    (uses_the_first_offset_group, {"in_channels": 32, "offset_groups": 4}, [{}]),
    (
        mixes_offset_groups_thinner_than_eight,
        {"in_channels": 32, "offset_groups": 8},
        [{"in_channels": 32, "offset_groups": 4}],
    ),
    (rejects_1x1, {"kernel": 1, "padding": 0}, [{}]),
    (transposes_oblong_kernels, {"kernel": (2, 3)}, [{"kernel": 2}]),
    (ignores_stride, {"stride": (1, 2)}, [{}]),
    (ignores_dilation, {"dilation": 2}, [{"stride": 2}]),
    (swaps_paddings, {"padding": (5, 4)}, [{"padding": 4}]),
    (shuffles_weight_groups, {"groups": 2}, [{}]),
    (
        ignores_stride_with_offset_groups,
        {"stride": 2, "offset_groups": 2},
        [{"stride": 2}, {"offset_groups": 2}],
    ),
]


@pytest.mark.parametrize("where", [FORWARD, BACKWARD], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("fault", "spoilt", "spared"),
    FEATURE_FAULTS,
    ids=[fault.__name__ for fault, spoilt, spared in FEATURE_FAULTS],
)
def test_only_calls_with_the_faulty_feature_leave_the_chip(chip, fault, spoilt, spared, where):
    plant(chip, fault, [where])
    deform_compat.patch()
    call = random_conv(device="npu", **spoilt)
    assert is_wrong(call)
    with pytest.warns(RuntimeWarning, match="npu back end failed its probe"):
        assert_matches_reference(call, "portable")
    for options in spared:
        assert_matches_reference(random_conv(device="npu", **options), "npu")


@pytest.mark.parametrize(
    "fault", [loses_samples_at_whole_numbers, takes_the_left_hand_derivative, swaps_x_and_y]
)
def test_a_fault_that_depends_on_the_offsets_sends_every_call_away_with_one_warning(chip, fault):
    plant(chip, fault)
    deform_compat.patch()
    call = random_conv(device="npu", spread=3.0)
    assert is_wrong(call._replace(offset=call.offset.round()))
    with pytest.warns(RuntimeWarning, match="failed its probe"):
        assert_matches_reference(call, "portable")
    for options in ({"spread": 0.0}, {"stride": 2}):  # A second warning would be an error.
        assert_matches_reference(random_conv(device="npu", **options), "portable")


def test_a_faulty_backward_leaves_inference_on_the_chip(chip):
    plant(chip, swaps_x_and_y, [BACKWARD])
    call = random_conv(device="npu")
    with pytest.warns(RuntimeWarning, match="grad_input is off by"):
        assert_matches_reference(call, "portable")
    with ran_on("npu"):
        run(call)


def test_a_compiled_graph_avoids_a_faulty_backward(chip):
    plant(chip, swaps_x_and_y, [BACKWARD])
    deform_compat.patch()
    compiled = torch.compile(deform_compat.deform_conv2d, backend="aot_eager")
    with pytest.warns(RuntimeWarning, match="failed its probe"):
        assert_matches_reference(random_conv(device="npu"), "npu", compiled)


def test_a_layer_is_probed_once_whatever_its_size(chip):
    run(random_conv(device="npu"))
    assert chip.launches == [FORWARD] * 2
    run(random_conv(device="npu", batch=3, in_channels=32, out_channels=5, size=12, mask=False))
    run(random_conv(device="npu", dtype=torch.float16))
    assert chip.launches == [FORWARD] * 4


def test_explain_names_the_layer_and_the_failure(chip):
    plant(chip, rejects_1x1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        route = run(random_conv(device="npu", kernel=1), deform_compat.explain)
    (reason,) = route.declined["npu"]
    assert "kernel 1x1" in reason
    assert reason.endswith("RuntimeError: ksize is out of range")


def test_hf32_rounding_is_a_fault_only_once_it_is_switched_off(chip):
    plant(chip, lambda launch: launch._replace(weight=launch.weight.half().float()))
    call = random_conv(device="npu")
    assert_matches_reference(call, "npu")
    torch.npu.conv.allow_hf32 = False
    with pytest.warns(RuntimeWarning, match="failed its probe"):
        assert_matches_reference(call, "portable")


@pytest.mark.parametrize("probed", [False, True], ids=["in-the-probe", "in-the-call"])
def test_out_of_memory_reaches_the_user_and_is_forgotten(chip, probed):
    def exhausted(launch):
        raise RuntimeError("NPU out of memory. Tried to allocate 2.00 MiB")

    call = random_conv(device="npu")
    if probed:
        run(call)
    plant(chip, exhausted)
    with pytest.raises(RuntimeError, match="out of memory"):
        run(call)
    chip.fault = None
    with ran_on("npu"):
        run(call)


@pytest.mark.parametrize("chip", ["950"], indirect=True)
def test_no_probe_runs_while_an_npu_graph_is_recorded(chip, monkeypatch):
    call = random_conv(device="npu")
    with monkeypatch.context() as recording:
        recording.setattr(torch.npu, "is_current_stream_capturing", lambda: True)
        with ran_on("portable"):
            run(call)
    assert (chip.launches, device.events["sync"]) == ([], 0)
    with ran_on("npu"):
        run(call)


@pytest.mark.parametrize("fast", [False, True], ids=["default", "fast"])
@pytest.mark.parametrize(
    ("chip", "captured"), [("910", "portable"), ("950", "npu")], indirect=["chip"]
)
def test_an_npu_graph_after_a_warm_up(chip, monkeypatch, fast, captured):
    deform_compat.patch(fast=fast)
    call = random_conv(device="npu")
    assert_matches_reference(call, "npu")
    monkeypatch.setattr(torch.npu, "is_current_stream_capturing", lambda: True)
    assert_matches_reference(call, captured)
