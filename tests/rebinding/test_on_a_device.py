"""Attention on a stand-in accelerator that has no kernel, and where only launches take time."""

from importlib import import_module

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import deform_compat
from deform_compat.cli.benchmarking.baselines import grid_sample_attention
from deform_compat.dispatch.routing import load_backend
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.draw import random_grad
from tests.cuda.support import deterministic_mode
from tests.extensions.trees import COPIES, plant_attention, planted
from tests.support.calls import as_leaves, assert_matches_reference, ran_on, run
from tests.support.stand_ins import device

pytestmark = [pytest.mark.stand_in("gadget"), pytest.mark.filterwarnings("error:deform_compat")]
LEVELS = [(7, 9), (4, 5), (2, 3)]


@pytest.fixture
def theirs(tmp_path):
    row = COPIES["with_points"]
    with planted(tmp_path) as plant:
        function = getattr(import_module(plant_attention(plant, row)), row.function)
        deform_compat.patch(fast=True)
        yield lambda call, shapes=LEVELS: function(
            call.value, shapes, call.locations, call.weights, list(call.points)
        )


def launches(function, call):
    call, grad = as_leaves(call), random_grad(call)
    device.operators.clear()
    torch.autograd.grad(function(call), [call.value, call.locations, call.weights], grad)
    return len([name for name in device.operators if not name.startswith("empty")])


def test_training_settles_near_the_launches_of_the_grid_sample_form():
    levels = [(20, 20), (10, 10), (5, 5)]
    call = random_attention(device="gadget", queries=300, heads=8, depth=32, levels=levels)
    baseline = grid_sample_attention(call).function
    usual = launches(lambda c: baseline(c.value, c.locations, c.weights), call)
    launches(run, call)
    with ran_on("grid_sample"):
        ours = launches(run, call)
    assert ours <= 1.5 * usual


def test_shapes_in_a_list_cost_no_wait(theirs):
    call = random_attention(device="gadget")
    launches(theirs, call)
    grad, call = random_grad(call), as_leaves(call)
    device.events.clear()
    with ran_on("grid_sample"):
        theirs(call).backward(grad)
    assert not +device.events


def test_nor_does_the_proof_read_shapes_that_are_on_the_device(theirs):
    call = random_attention(device="gadget")
    run(call)  # the operator checks the shapes once
    device.events.clear()
    with ran_on("grid_sample"):
        theirs(call, call.spatial_shapes)
    waits_with_the_proof = +device.events
    device.events.clear()
    run(call)
    assert waits_with_the_proof == +device.events


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_model_gets_our_attention(theirs, backend):
    call = random_attention(device="gadget")
    expected = theirs(call).cpu()
    torch._dynamo.reset()
    with ran_on("grid_sample"):
        found = torch.compile(theirs, backend=backend, fullgraph=True)(call, call.spatial_shapes)
    torch.testing.assert_close(found.cpu(), expected)


def test_a_first_call_inside_a_checkpoint(theirs):
    call = as_leaves(random_attention(device="gadget"))
    options = {"use_reentrant": False, "preserve_rng_state": False}
    checkpoint(lambda: theirs(call), **options).square().sum().backward()
    assert deform_compat.stats() == {"grid_sample": 2}
    assert call.value.grad.cpu().any()


def test_deterministic_training_takes_portable():
    with deterministic_mode():
        assert_matches_reference(random_attention(device="gadget"), "portable")


def test_portable_takes_it_if_that_is_quicker(monkeypatch):
    backend = load_backend(ATTENTION, "grid_sample")
    operands = backend.operands
    monkeypatch.setattr(
        backend, "operands", lambda call: device.clock.advance(10_000) or operands(call)
    )
    assert_matches_reference(random_attention(device="gadget"), "portable")


@pytest.mark.usefixtures("_fresh_probes")
def test_a_device_without_its_backward_infers_on_it_and_says_nothing(monkeypatch):
    monkeypatch.setattr(device, "_MISSING", (*device._MISSING, "grid_sampler_2d_backward"))
    call = random_attention(device="gadget")
    assert_matches_reference(call, "portable")
    with ran_on("grid_sample"):
        run(call)
