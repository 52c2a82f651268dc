"""The choice of back end, and how ``explain``, ``stats``, the log and errors report it."""

import logging

import pytest
import torch

import deform_compat
from deform_compat.dispatch.routing import load_backend
from deform_compat.native import torchvision_op
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import as_leaves, ran_on, run, run_with_gradients
from tests.support.ways import each_way, own_backend


def explain(call):
    return run(call, deform_compat.explain)


def test_explain_gives_reasons_as_data_and_runs_nothing():
    deform_compat.patch()
    assert explain(random_conv()).declined == {}
    route = explain(random_conv(dtype=torch.bfloat16))
    assert route.backend == own_backend()
    assert route.declined["native"] == ["torchvision has no bfloat16 kernel"]
    assert f"runs on {route.backend}\n  native declined: torchvision has no bf" in str(route)
    assert deform_compat.stats() == {}


@each_way
def test_a_forced_back_end_raises_with_its_reasons(way):
    deform_compat.patch(backend="native", fast=True)
    with pytest.raises(
        RuntimeError, match=r"(?s)float16.*native declined.*inaccurate.*Drop backend"
    ):
        run(random_conv(dtype=torch.float16), way)
    assert deform_compat.stats() == {}


def test_a_forced_back_end_does_not_fall_through_under_torch_func():
    deform_compat.patch(backend="native")
    call = random_conv()
    with pytest.raises(RuntimeError, match=r"native declined: it cannot run under torch\.func"):
        torch.func.grad(lambda input: run(call._replace(input=input)).sum())(call.input)


def test_a_kernels_exception_reaches_the_user(monkeypatch):
    def exhausted(call):
        raise MemoryError

    monkeypatch.setattr(load_backend(CONV, "native"), "forward", exhausted)
    with pytest.raises(MemoryError), ran_on("native"):
        run(random_conv())


def test_a_missing_backward_kernel_matters_only_in_training(monkeypatch):
    monkeypatch.setattr(
        torchvision_op, "has_kernel", lambda operator, key: operator == torchvision_op.FORWARD
    )
    assert explain(random_conv()).backend == "native"
    route = explain(as_leaves(random_conv()))
    assert route.declined["native"] == ["this torchvision has no backward kernel for cpu"]
    with torch.no_grad():
        assert explain(as_leaves(random_conv())).backend == "native"


def test_our_own_kernels_are_not_mistaken_for_torchvisions():
    deform_compat.patch()
    assert not torchvision_op.has_kernel(torchvision_op.FORWARD, "PrivateUse1")
    assert not torchvision_op.has_kernel(torchvision_op.FORWARD, "AutocastCPU")


@pytest.mark.parametrize(("warn_only", "declines"), [(False, True), (True, False)])
def test_native_declines_a_deterministic_backward_on_cuda(monkeypatch, warn_only, declines):
    """The decision alone, on CPU tensors that say they are not."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torchvision_op, "has_kernel", lambda operator, key: True)
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        assert explain(random_conv()).backend == "native"
        assert ("native" in explain(as_leaves(random_conv())).declined) == declines
    finally:
        torch.use_deterministic_algorithms(False)


@each_way
def test_stats_count_forward_calls_since_the_last_patch(way):
    deform_compat.patch()
    run(random_conv(), way)
    run_with_gradients(random_conv(), way)
    run(random_conv(dtype=torch.bfloat16), way)
    deform_compat.stats().clear()  # a copy
    assert deform_compat.stats() == {"native": 2, own_backend(): 1}
    deform_compat.patch()
    assert deform_compat.stats() == {}


def test_each_new_route_is_logged_once(caplog):
    deform_compat.patch()
    with caplog.at_level(logging.INFO, logger="deform_compat"):
        for size in (5, 6):
            run(random_conv(size=size))
            run(random_conv(size=size, dtype=torch.bfloat16))
    first, second = caplog.messages
    assert first == "deform_conv2d on cpu, torch.float32, runs on native"
    assert "native declined: torchvision has no bfloat16 kernel" in second
