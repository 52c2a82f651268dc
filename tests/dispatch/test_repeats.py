"""A call that comes again skips validation and routing, until something that they read changes."""

import numpy as np
import pytest
import torch

import deform_compat
from deform_compat.dispatch import repeats
from deform_compat.operators.conv import CONV
from deform_compat.settings import state
from tests.support.calls import ran_on, run
from tests.support.ways import own_backend


@pytest.fixture
def call():
    deform_compat.patch()
    call = CONV.sample()
    for _ in range(2):
        run(call)
    return call


def convolve(call, **options):
    return deform_compat.deform_conv2d(call.input, call.offset, call.weight, padding=1, **options)


def test_it_is_neither_validated_nor_routed_again(call, monkeypatch):
    monkeypatch.setattr(CONV, "validate", None)
    monkeypatch.setattr(repeats, "decide", None)
    with ran_on("native"):
        run(call)


def test_its_route_follows_the_settings_into_a_block_and_out(call):
    with deform_compat.patched(backend="portable"), ran_on("portable"):
        run(call)
    with ran_on("native"):
        run(call)
    deform_compat.patch(fast=True)
    with ran_on(own_backend()):
        run(call)


def test_its_route_follows_an_observer(call, monkeypatch):
    class Forcing(state.Observer):
        def backend_for(self, call, forced):
            return "portable"

    monkeypatch.setattr(state, "observer", Forcing())
    with ran_on("portable"):
        run(call)


@pytest.mark.parametrize("stride", [1.0, np.float32(1), [1, 1, 1], torch.ones(())])
def test_a_bad_option_is_not_taken_for_a_good_one_that_it_equals(call, stride):
    for good in (1, [1, 1]) * 2:
        convolve(call, stride=good)
    with pytest.raises(RuntimeError, match="stride must"):
        convolve(call, stride=stride)


def test_a_patch_for_each_call_does_not_grow_the_table(call):
    for _ in range(3 * repeats._MOST_DECISIONS):
        deform_compat.patch()
        run(call)
    (repeat,) = repeats._repeats.values()
    assert len(repeat._decisions) <= repeats._MOST_DECISIONS
