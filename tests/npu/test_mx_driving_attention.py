"""mx_driving's attention kernel takes only the calls that it gets right."""

import sys
from types import ModuleType

import pytest
import torch

import deform_compat
from deform_compat.dispatch.routing import choose
from deform_compat.operators.attention.samples import random_attention
from tests.cuda.support import deterministic_mode
from tests.support.calls import as_leaves, assert_close_to, assert_matches_reference, ran_on, run
from tests.support.stand_ins import device

pytestmark = pytest.mark.stand_in("npu")


def layer(**options):
    return random_attention(**{"device": "npu", "depth": 8, **options})


def why_not_fused(call):
    return "; ".join(choose(call, forced=None).declined["mx_driving"])


@pytest.fixture
def _costly_sampler(monkeypatch):
    """On the device's clock, grid_sample's few launches would otherwise beat the fused kernel."""
    sampler = torch.grid_sampler_2d

    def costly_sampler(*arguments):
        device.clock.advance(30)
        return sampler(*arguments)

    monkeypatch.setattr(torch, "grid_sampler_2d", costly_sampler)


@pytest.mark.usefixtures("_costly_sampler")
@pytest.mark.parametrize(("cost", "winner"), [(1, "mx_driving"), (10_000, "grid_sample")])
def test_it_is_timed_against_the_others_and_the_log_has_the_times(fused, caplog, cost, winner):
    fused.cost = cost
    deform_compat.patch()
    with caplog.at_level("INFO", "deform_compat"):
        assert_matches_reference(layer(), winner)
    assert f"runs on {winner}\n  {winner} took " in caplog.text


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": torch.float64}, "no float64"),
        ({"points": (3, 6, 3)}, "as many points in every level, got [3, 6, 3]"),
        ({"points": 22}, "at most 64 points in all levels, got 66"),
        ({"depth": 12}, "multiple of 8 channels per head, got 12"),
        ({"depth": 264}, "at most 256 channels per head"),
        ({"heads": 16}, "at most 8 heads"),
        ({"levels": [(0, 3)]}, "no empty tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_call_runs_on_grid_sample(fused, options, reason):
    assert reason in why_not_fused(layer(**options))
    assert_matches_reference(layer(**options), "grid_sample")
    assert fused.launches == []


def test_a_call_too_large_for_its_indices(fused):
    call = layer(batch=1)
    vast = call._replace(
        value=call.value.expand(2**21, -1, -1, -1),
        locations=call.locations.expand(2**21, -1, -1, -1, -1),
        weights=call.weights.expand(2**21, -1, -1, -1),
    )
    assert "32-bit" in why_not_fused(vast)


def test_without_the_package_or_its_function(chip, monkeypatch):
    assert why_not_fused(layer()) == "the program has not imported mx_driving"
    monkeypatch.setitem(sys.modules, "mx_driving", ModuleType("mx_driving"))
    assert why_not_fused(layer()) == "this mx_driving has no multi_scale_deformable_attn"


def test_deterministic_mode_moves_only_training(fused):
    with deterministic_mode():
        assert "not deterministic" in why_not_fused(layer()._replace(training=True))
        with ran_on("mx_driving"):
            run(layer())


@pytest.mark.usefixtures("_costly_sampler")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_is_routed_to_it_without_being_forced(fused, mode):
    deform_compat.patch()
    call = as_leaves(layer())
    with mode(), ran_on("mx_driving"):
        output = run(call)
    assert fused.launches[-1] == call.value.shape
    assert_close_to(call, output, None, ())


@pytest.mark.usefixtures("_fresh_probes", "_costly_sampler")
def test_a_faulty_backward_moves_only_training(fused):
    fused.fault = lambda output: 2 * output - output.detach()
    with pytest.warns(RuntimeWarning, match="mx_driving back end failed its probe for 2 heads"):
        assert_matches_reference(layer(), "grid_sample")
    with ran_on("mx_driving"):
        run(layer())


@pytest.mark.usefixtures("_fresh_probes")
def test_the_probe_finds_x_and_y_exchanged(fused):
    kernel = fused.multi_scale_deformable_attn

    def exchanging(value, shapes, starts, locations, weights):
        return kernel(value, shapes, starts, locations.flip(-1), weights)

    fused.multi_scale_deformable_attn = exchanging
    with pytest.warns(RuntimeWarning, match="output is off"), ran_on("grid_sample"):
        run(layer())
