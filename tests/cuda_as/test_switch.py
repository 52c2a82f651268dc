"""Switching the setting on and off, and what is said when it cannot hold."""

import os
import pkgutil
import sys
import types
from contextlib import suppress

import pytest
import torch

import deform_compat
from deform_compat.cuda_as.table import ROWS
from deform_compat.report import findings
from deform_compat.settings import state
from tests.cuda_as.helpers import NO_CUDA, assert_on, without_a_gpu

RIVAL = "torch_npu.contrib.transfer_to_npu"


def contents_of_torch():
    """The identity of each attribute, in every module and class that the table touches."""
    contents = {}
    for path in {row.path.rpartition(".")[0] for row in ROWS}:
        with suppress(ImportError, AttributeError):
            for name, value in vars(pkgutil.resolve_name(path)).items():
                if callable(value):
                    contents[path, name] = id(value)
    return contents


def test_unpatch_leaves_torch_exactly_as_it_was(target):
    deform_compat.unpatch()
    before = contents_of_torch()
    deform_compat.patch()
    assert contents_of_torch() == before
    for leave in (deform_compat.unpatch, deform_compat.patch):
        deform_compat.patch(cuda_as=target)
        assert contents_of_torch() != before
        leave()
        assert contents_of_torch() == before
    with deform_compat.patched(cuda_as=target):
        assert_on(target, torch.ones(1).cuda(), [1])
    assert contents_of_torch() == before


@pytest.mark.skipif(not torch.__version__.startswith("2.14"), reason="it lacks some of the names")
def test_no_row_is_misspelt():
    assert all(callable(pkgutil.resolve_name(row.path)) for row in ROWS)


@without_a_gpu
def test_a_name_that_the_program_kept_follows_the_switch(target):
    from torch import zeros
    from torch.cuda import Event, is_available

    deform_compat.unpatch()
    assert not is_available()
    for ask in (lambda: zeros(1, device="cuda"), lambda: Event().record()):
        with pytest.raises(NO_CUDA):
            ask()
    deform_compat.patch(cuda_as=target)
    assert is_available()
    assert_on(target, zeros(1, device="cuda"), [0])


def test_someone_elses_later_patch_is_left_in_place(target, monkeypatch):
    def theirs():
        return "theirs"

    original = torch.cuda.ipc_collect.__wrapped__
    torch.cuda.ipc_collect = theirs
    deform_compat.unpatch()
    left = torch.cuda.ipc_collect
    torch.cuda.ipc_collect = original
    assert left is theirs


def test_a_later_patch_changes_the_target(target):
    deform_compat.patch(cuda_as=torch.device("cpu"))
    assert_on("cpu", torch.ones(1).cuda(), [1])
    with deform_compat.patched(cuda_as=target):
        assert_on(target, torch.ones(1).cuda(), [1])
    assert_on("cpu", torch.ones(1).cuda(), [1])


@without_a_gpu
def test_the_argument_overrules_the_variable(monkeypatch):
    monkeypatch.setenv("DEFORM_COMPAT", "cuda_as=cpu")
    deform_compat.patch(fast=True)
    assert torch.cuda.is_available()
    deform_compat.patch(cuda_as=None)
    assert not torch.cuda.is_available()


@without_a_gpu
def test_auto_takes_the_accelerator_that_is_there_or_else_the_cpu(target):
    deform_compat.patch(cuda_as="auto")
    expected = "cpu" if target == "lazy" else target  # That is no accelerator.
    if torch.backends.mps.is_available():
        pytest.skip("this machine has an accelerator of its own")
    assert_on(expected, torch.ones(1).cuda(), [1])
    assert f"CUDA: sent to {expected}" in findings.lines(state.settings)


def test_auto_does_nothing_where_cuda_works_and_does_not_start_it(monkeypatch):
    def is_available():
        return os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"

    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    before = contents_of_torch()
    deform_compat.patch(cuda_as="auto")
    assert contents_of_torch() == before
    assert "PYTORCH_NVML_BASED_CUDA_CHECK" not in os.environ
    assert "CUDA: left: it works here" in findings.lines(state.settings)


WRONG = {"cpuu": "is absent", "hpu": "is absent", "meta": "is absent", "cuda:1": "other than CUDA"}


@pytest.mark.parametrize("name", WRONG)
def test_an_absent_or_misspelt_device_is_a_clear_error(target, name):
    with pytest.raises(ValueError, match=f"cuda_as={name}: .*{WRONG[name]}"):
        deform_compat.patch(cuda_as=name)
    assert_on(target, torch.ones(1).cuda(), [1])  # Nothing has changed.


def test_in_the_variable_it_is_an_error_once_cuda_is_asked_for(monkeypatch):
    monkeypatch.setenv("DEFORM_COMPAT", "cuda_as=cpuu")
    deform_compat.patch()
    assert torch.ones(1, device="cpu").to(torch.float64).item() == 1
    for ask in (lambda: torch.cuda.is_available(), lambda: torch.ones(1).cuda()):
        with pytest.raises(ValueError, match=r"cuda_as=cpuu: device 'cpuu' is absent .* found cpu"):
            ask()


def test_we_stand_down_if_transfer_to_npu_is_loaded(target, monkeypatch):
    deform_compat.unpatch()
    before = contents_of_torch()
    monkeypatch.setitem(sys.modules, RIVAL, types.ModuleType(RIVAL))
    with pytest.warns(RuntimeWarning, match=f"cuda_as stands down, since {RIVAL} is loaded"):
        deform_compat.patch(cuda_as=target)
    assert contents_of_torch() == before
    assert deform_compat.is_patched()
    assert f"CUDA: left to {RIVAL}" in findings.lines(state.settings)


@without_a_gpu
def test_we_stand_down_if_it_loads_later(target, tmp_path, monkeypatch):
    """The stand-in for Huawei's module wraps what it finds, which is our wrapper."""
    contrib = tmp_path / "torch_npu" / "contrib"
    contrib.mkdir(parents=True)
    text = "import torch\nfound = torch.cuda.is_available\nanswer = lambda: found()\n"
    (contrib / "transfer_to_npu.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("torch_npu", "torch_npu.contrib", RIVAL):
        monkeypatch.setitem(sys.modules, name, None)  # This has the import undone afterwards.
        del sys.modules[name]
    with pytest.warns(RuntimeWarning, match="cuda_as stands down"):
        from torch_npu.contrib import transfer_to_npu
    assert not transfer_to_npu.answer()
    assert not torch.cuda.is_available()
