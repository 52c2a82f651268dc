"""A short call that repeats gets a prepared forward, which must follow all that may change."""

import pytest
import torch

import deform_compat
from deform_compat.cpu.conv import BACKEND, CpuConv
from deform_compat.operators.calls import converted
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import assert_close_to, assert_same_bits, ran_on, run


@pytest.fixture
def call():
    deform_compat.patch(fast=True)
    call = random_conv()
    for _ in range(2):
        run(call)
    return call


def assert_right(call):
    with ran_on("cpu"):
        assert_close_to(call, run(call), None, [None] * 5)


def test_it_reads_each_calls_own_tensors(call, monkeypatch):
    first = run(call)
    kept = first.clone()
    monkeypatch.delattr(CpuConv, "_forward")
    monkeypatch.setattr(BACKEND, "prepared", None)
    assert_right(random_conv(seed=1))
    assert_same_bits(first, kept)


@pytest.mark.parametrize("name", ["input", "offset", "weight", "mask"])
def test_another_layout_is_not_read_as_the_last(call, name):
    turned = getattr(call, name).contiguous(memory_format=torch.channels_last)
    for _ in range(3):
        assert_right(call._replace(**{name: turned}))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_nor_is_another_dtype(call, dtype):
    for _ in range(3):
        assert_right(converted(call, lambda tensor: tensor.to(dtype)))


def test_freed_memory_is_still_refused(call):
    call.weight.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match=r"weight has shape .* short of that"):
        run(call)


def test_a_gradient_is_recorded_once_it_is_wanted(call):
    call.weight.requires_grad_()
    assert run(call).requires_grad


def test_the_profiler_sees_it(call):
    with torch.profiler.profile() as profile:
        run(call)
    assert "deform_compat::deform_conv2d" in [event.name for event in profile.events()]


def test_it_follows_the_number_of_threads(call, monkeypatch, use_threads):
    seen, prepared = [], BACKEND.prepared
    monkeypatch.setattr(
        BACKEND, "prepared", lambda *given: seen.append(torch.get_num_threads()) or prepared(*given)
    )
    for threads in (5, 5, 7):
        use_threads(threads)
        assert_right(call)
    assert seen == [5, 7]
