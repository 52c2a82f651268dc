"""``patch``, ``unpatch``, ``patched`` and ``is_patched``."""

import gc
import inspect
import re

import pytest
import torch
import torchvision
from torch._subclasses import FakeTensorMode
from torch.utils import flop_counter

import deform_compat
from deform_compat.names import BACKENDS, FLAGS
from deform_compat.operators.conv.samples import random_conv
from deform_compat.settings import state
from tests.support.calls import ran_on, run
from tests.support.ways import each_way, early_name, own_backend


def torch_state():
    return (
        {slot for slot in torch.library._impls if slot.startswith("torchvision/")},
        dict(vars(torchvision.ops)),
        dict(vars(torchvision.ops.deform_conv)),
        early_name.__module__,
        set(flop_counter.FlopCounterMode(display=False).__dict__.get("flop_registry", ())),
    )


def test_patch_swaps_both_names():
    assert not deform_compat.is_patched()
    deform_compat.patch()
    assert deform_compat.is_patched()
    assert torchvision.ops.deform_conv2d.__code__ is deform_compat.deform_conv2d.__code__
    assert (
        torchvision.ops.deform_conv.deform_conv2d.__code__ is deform_compat.deform_conv2d.__code__
    )


def test_the_signature_is_torchvisions():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in found]

    assert parameters(deform_compat.deform_conv2d) == parameters(early_name)


def test_the_help_of_patch_lists_every_back_end():
    listed = re.findall(r'^ *- ``"(\w+)"``: ', deform_compat.patch.__doc__, re.MULTILINE)
    assert listed == list(BACKENDS)


@pytest.mark.parametrize("function", [deform_compat.patch, deform_compat.patched])
def test_the_help_shows_every_setting_and_where_its_default_comes_from(function):
    parameters = inspect.signature(function).parameters
    assert set(parameters) == {*FLAGS, "backend", "cuda_as"}
    for name, parameter in parameters.items():
        assert repr(parameter.default) == "<from the environment, or off>"
        assert f" {name}: " in function.__doc__


@pytest.mark.parametrize(
    ("given", "fast", "backend"),
    [
        ({}, True, "portable"),
        ({"fast": ..., "backend": ...}, True, "portable"),
        ({"fast": False, "backend": "native"}, False, "native"),
        ({"fast": None, "backend": None}, False, None),
    ],
    ids=["left out", "ellipsis", "given", "None"],
)
def test_only_a_setting_that_is_left_out_comes_from_the_variable(monkeypatch, given, fast, backend):
    monkeypatch.setenv("DEFORM_COMPAT", "fast,backend=portable")
    deform_compat.patch(**given)
    assert state.settings.fast is fast
    assert state.settings.backend == backend


def test_an_ellipsis_switches_nothing_on():
    deform_compat.patch(fast=...)
    assert not state.settings.fast


@pytest.mark.filterwarnings("error")
def test_unpatch_leaves_no_trace_however_often_either_is_called():
    before = torch_state()
    for _ in range(2):
        deform_compat.patch()
        once = torch_state()
        deform_compat.patch(fast=True)
        gc.collect()
        assert torch_state() == once != before
        deform_compat.unpatch()
        deform_compat.unpatch()
        assert not deform_compat.is_patched()
        assert torch_state() == before


@each_way
def test_after_unpatch_torchvision_is_back_with_its_errors(way):
    deform_compat.patch()
    deform_compat.unpatch()
    run(random_conv(), way)
    with pytest.raises(RuntimeError, match="BFloat16"):
        run(random_conv(dtype=torch.bfloat16), way)
    assert deform_compat.stats() == {}


@pytest.mark.skipif(torch.__version__ < "2.4", reason="needs fake CUDA tensors under autocast")
def test_torchvisions_cuda_autocast_rule_holds_under_a_dispatch_mode():
    """There, torch looks Python kernels up in a table of its own."""

    def under_cuda_autocast():
        with FakeTensorMode():
            input = torch.empty(1, 1, 2, 2, device="cuda", dtype=torch.float16)
            offset = torch.empty(1, 2, 2, 2, device="cuda")
            weight = torch.empty(1, 1, 1, 1, device="cuda")
            torch.set_autocast_enabled("cuda", True)
            try:
                return early_name(input, offset, weight).dtype
            finally:
                torch.set_autocast_enabled("cuda", False)

    with deform_compat.patched():
        assert under_cuda_autocast() == torch.float16
    assert under_cuda_autocast() == torch.float16


def test_after_unpatch_torchvision_gets_what_it_refuses_under_autocast():
    with deform_compat.patched():
        pass
    call = random_conv(dtype=torch.float64)
    with torch.autocast("cpu"), pytest.raises(RuntimeError, match="expected scalar type"):
        run(call._replace(offset=call.offset.float()), early_name)


def test_a_later_patch_replaces_the_settings():
    deform_compat.patch(backend="portable")
    deform_compat.patch()
    with ran_on("native"):
        run(random_conv(), early_name)


def test_patched_nests_and_restores_after_an_error():
    def route():
        return run(random_conv(), deform_compat.explain).backend

    with deform_compat.patched(fast=True):
        with pytest.raises(KeyError, match="native"), deform_compat.patched(backend="native"):
            raise KeyError(route())
        assert deform_compat.is_patched()
        assert route() == own_backend()
    assert not deform_compat.is_patched()
    assert route() == "native"


def test_an_unknown_back_end_changes_nothing():
    with pytest.raises(ValueError, match=r"backend must be one of native.*'gpu'"):
        deform_compat.patch(backend="gpu")
    assert not deform_compat.is_patched()


def test_patch_takes_the_place_back_and_unpatch_returns_it(monkeypatch):
    monkeypatch.setattr(torchvision.ops, "deform_conv2d", print)
    with deform_compat.patched():
        assert torchvision.ops.deform_conv2d.__code__ is deform_compat.deform_conv2d.__code__
    assert torchvision.ops.deform_conv2d is print


def test_unpatch_spares_a_later_patch_by_someone_else(monkeypatch):
    monkeypatch.setattr(torchvision.ops, "deform_conv2d", early_name)
    with deform_compat.patched():
        torchvision.ops.deform_conv2d = print
    assert torchvision.ops.deform_conv2d is print
