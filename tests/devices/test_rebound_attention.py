"""On a stand-in accelerator, a rebound function is timed against the original."""

from importlib import import_module

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import deform_compat
from deform_compat.names import FAST, foreign
from deform_compat.operators.attention.samples import random_attention
from tests.cuda.support import deterministic_mode
from tests.extensions.trees import plant_attention, planted
from tests.stand_ins import device
from tests.support.calls import as_leaves

pytestmark = [pytest.mark.stand_in("gadget"), pytest.mark.filterwarnings("error:deform_compat")]
SLOW = 10_000


@pytest.fixture
def theirs(tmp_path):
    """Its ``cost`` is the device's time for a call, and ``calls`` has each call's device."""
    row = next(row for row in foreign(FAST) if row.ours == "attention.with_points")
    edit = ('    if method != "default":', '    spend(value)\n    if method != "default":')
    with planted(tmp_path) as plant:
        module = import_module(plant_attention(plant, row, edit))

        def spend(value):
            if not value.is_cpu:
                module.calls.append(value.device.type)
                device.clock.advance(module.cost)

        def run(call):
            levels = [(7, 9), (4, 5), (2, 3)]
            return getattr(module, row.function)(call.value, levels, *call[2:4], list(call.points))

        module.spend, module.run = spend, run
        deform_compat.patch(fast=True)
        yield module


@pytest.mark.parametrize(("cost", "ours"), [(0, False), (SLOW, True)])
@pytest.mark.parametrize("training", [False, True])
def test_the_quicker_one_wins_and_is_kept(theirs, cost, ours, training):
    call, theirs.cost = as_leaves(random_attention(device="gadget")), cost
    with torch.set_grad_enabled(training):
        theirs.run(call)
        assert [t.grad for t in call.tensors] == [None] * 4
        theirs.calls.clear()
        theirs.cost = SLOW - cost
        theirs.run(call)
    assert deform_compat.stats() == ({"portable": 2} if ours else {})
    assert theirs.calls == ([] if ours else ["gadget"])


def test_a_trial_inside_a_checkpoint(theirs):
    call, theirs.cost = as_leaves(random_attention(device="gadget")), SLOW
    options = {"use_reentrant": False, "preserve_rng_state": False}
    checkpoint(lambda: theirs.run(call), **options).square().sum().backward()
    assert deform_compat.stats() == {"portable": 2}
    assert call.value.grad.cpu().any()


def test_no_trial_in_deterministic_mode_or_for_a_forced_back_end(theirs):
    call, theirs.cost = random_attention(device="gadget"), SLOW
    with deterministic_mode():
        theirs.run(call)
    assert (theirs.calls, deform_compat.stats()) == (["gadget"], {})
    deform_compat.patch(fast=True, backend="portable")
    theirs.run(call)
    assert (theirs.calls, deform_compat.stats()) == (["gadget"], {"portable": 1})
