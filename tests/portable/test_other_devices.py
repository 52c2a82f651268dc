"""A device that the routing table does not name."""

import functools
import json

import pytest
import torch
from torch.nn import functional
from torchvision.ops import deform_conv2d as early_alias

import deform_compat
from deform_compat.checking.comparison import relative_error
from deform_compat.cli import check_rows
from deform_compat.cli.main import main
from deform_compat.core.device import device_named
from deform_compat.native import torchvision_op
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.conv import CONV, CONV3D
from deform_compat.operators.conv.samples import random_conv
from deform_compat.portable.conv import PortableConv
from tests.support.calls import (
    as_leaves,
    assert_matches_reference,
    assert_same_bits,
    ran_on,
    run,
    run_with_gradients,
)
from tests.support.parity.suite import AggregateParity, AttentionParity, ConvParity
from tests.support.stand_ins import device

pytestmark = pytest.mark.stand_in("gadget")


@pytest.fixture(autouse=True)
def _no_cpu_fallback():
    device.events.clear()
    yield
    assert device.events["cpu fallback"] == 0


def pad_at_a_higher_rank(monkeypatch):
    """Like MPS, the stand-in device then corrupts wide rows, since their rank is above 4."""
    pad = functional.pad
    monkeypatch.setattr(functional, "pad", lambda tensor, *rest: pad(tensor[None], *rest)[0])


class TestPortable(ConvParity):
    backend = "portable"
    device = "gadget"
    dtypes = (torch.float32,)


@pytest.mark.parametrize("case", CONV3D.cases)
def test_a_volume_runs_on_portable(case):
    assert_matches_reference(CONV3D.sample(device="gadget", **CONV3D.cases[case]), "portable")


class TestPortableAggregate(AggregateParity):
    backend = "portable"
    device = "gadget"
    dtypes = (torch.float32,)


class TestPortableAttention(AttentionParity):
    backend = "portable"
    device = "gadget"
    dtypes = (torch.float32,)


class TestGridSampleAggregate(TestPortableAggregate):
    backend = "grid_sample"


class TestGridSampleAttention(TestPortableAttention):
    backend = "grid_sample"


@pytest.mark.parametrize("fast", [False, True], ids=["default", "fast"])
@pytest.mark.parametrize("function", [None, early_alias])
def test_it_runs_on_portable(fast, function):
    deform_compat.patch(fast=fast)
    call = random_conv(device="gadget")
    assert_matches_reference(call, "portable", function)
    declined = run(call, deform_compat.explain).declined
    assert declined == {"native": ["this torchvision has no kernel for gadget"]}


@pytest.mark.parametrize("function", [None, early_alias])
def test_with_a_torchvision_forward_alone_it_infers_on_native_and_trains_on_portable(
    torchvision_kernels, function
):
    launches = torchvision_kernels("other", torchvision_op.FORWARD).launches
    deform_compat.patch()
    call = random_conv(device="gadget")
    with ran_on("native"):
        inferred = run(call, function)
    trained, _ = assert_matches_reference(call, "portable", function)
    assert relative_error(inferred, trained) < 1e-5
    assert launches == [torchvision_op.FORWARD]
    declined = run(as_leaves(call), deform_compat.explain).declined
    assert declined == {"native": ["this torchvision has no backward kernel for gadget"]}


def test_with_a_torchvision_forward_alone_a_compiled_backward_runs_on_portable(torchvision_kernels):
    launches = torchvision_kernels("other", torchvision_op.FORWARD).launches
    deform_compat.patch()
    compiled = torch.compile(deform_compat.deform_conv2d, backend="aot_eager")
    assert_matches_reference(random_conv(device="gadget"), "native", compiled)
    assert launches == [torchvision_op.FORWARD]


def test_kernels_that_arrive_after_the_patch_are_used(torchvision_kernels):
    deform_compat.patch()
    call = random_conv(device="gadget")
    assert_matches_reference(call, "portable")
    launches = torchvision_kernels("other").launches
    assert_matches_reference(call, "native")
    assert launches == [torchvision_op.FORWARD, torchvision_op.BACKWARD]


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(random_conv, in_channels=256),
        functools.partial(random_aggregate, channels=256, groups=1),
    ],
    ids=["conv", "aggregate"],
)
def test_rows_of_65536_values_survive_a_device_that_pads_like_mps(make):
    deform_compat.patch(backend="portable")
    wide = torch.ones(1, 1, 1, 252, 256, device="gadget")
    assert not functional.pad(wide, (0, 0, 2, 2, 2, 2)).any()
    assert_matches_reference(make(device="gadget", batch=1, size=(1, 252), stride=9), "portable")


@pytest.mark.usefixtures("_fresh_probes")
@pytest.mark.parametrize("make", [random_conv, random_aggregate])
def test_a_fault_that_shows_only_in_wide_rows_sends_calls_to_the_cpu(monkeypatch, make):
    monkeypatch.setattr(device, "_MISSING", (*device._MISSING, "grid_sampler_2d"))
    pad_at_a_higher_rank(monkeypatch)
    with pytest.warns(RuntimeWarning, match="portable back end failed its probe.*check"):
        assert_matches_reference(make(device="gadget"), "cpu_fallback")


@pytest.mark.usefixtures("_fresh_probes")
@pytest.mark.parametrize("function", [None, early_alias])
def test_what_ran_through_the_devices_cpu_fallback_still_runs(monkeypatch, function):
    call = random_conv(device="gadget")
    expected = run_with_gradients(call, early_alias)
    assert device.events.pop("cpu fallback") == 2
    monkeypatch.setattr(device, "_MISSING", (*device._MISSING, "index_select"))
    deform_compat.patch()
    found = assert_matches_reference(call, "cpu_fallback", function)
    assert_same_bits(device.host_view(found), device.host_view(expected))


@pytest.mark.usefixtures("_fresh_probes")
def test_portable_is_probed_once_and_coarse_products_pass(monkeypatch):
    bmm = torch.bmm

    def coarse_bmm(left, right):
        return bmm(left.bfloat16().float(), right.bfloat16().float())

    monkeypatch.setattr(torch, "bmm", coarse_bmm)
    first = random_conv(device="gadget")
    second = random_conv(device="gadget", in_channels=3)
    with ran_on("portable", 2):
        run(first)
        assert device.events.pop("sync")
        run(second)
    assert not device.events["sync"]


@pytest.mark.parametrize(
    "options",
    [
        {"size": (130, 260), "kernel": 1, "padding": 0, "in_channels": 16, "out_channels": 16},
        {"size": 4, "in_channels": 3641, "out_channels": 16},
        {"in_channels": 1},
    ],
    ids=["many-pixels", "many-channels", "one-channel"],
)
def test_layers_that_would_meet_the_other_faults_of_mps(options):
    assert_matches_reference(random_conv(device="gadget", batch=1, **options), "portable")


@pytest.mark.usefixtures("_fresh_probes")
def test_attention_is_probed_too(monkeypatch):
    select = torch.Tensor.index_select

    def with_16_bit_rows(table, axis, rows):
        return select(table, axis, rows % 2**16)

    monkeypatch.setattr(torch.Tensor, "index_select", with_16_bit_rows)
    deform_compat.patch(backend="portable")
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="failed its probe"):
        run(random_attention(device="gadget"))


@pytest.fixture
def failed_cases(monkeypatch, capsys):
    """Runs ``check`` on the convolution in float32, and gives each back end's failing cases."""
    monkeypatch.setattr(check_rows, "FLOAT_DTYPES", [torch.float32])
    monkeypatch.setattr(check_rows, "FUNCTIONS", {deform_compat.deform_conv2d: CONV})
    monkeypatch.setattr(PortableConv, "probes", lambda backend, call: ())

    def case_of(failure):
        return failure.partition(":")[0]

    def run_check():
        main(["check", "--device", "gadget", "--json"])
        rows = json.loads(capsys.readouterr().out)["rows"]
        assert all(row["errors"] for row in rows)
        return {row["backend"]: [case_of(failure) for failure in row["failures"]] for row in rows}

    return run_check


@pytest.mark.usefixtures("_fresh_probes")
def test_check_passes_on_mps_and_would_find_each_of_its_faults(
    torchvision_kernels, monkeypatch, failed_cases
):
    torchvision_kernels("mps")
    assert failed_cases() == {"native": [], "portable": []}
    pad_at_a_higher_rank(monkeypatch)
    monkeypatch.setattr(device_named("gadget"), "longest_sum", None)
    monkeypatch.setattr("deform_compat.native.conv._at_storage_start", lambda call: call)
    assert failed_cases() == {
        "native": ["sliced tensors"],
        "portable": ["realistic width", "realistic area"],
    }
