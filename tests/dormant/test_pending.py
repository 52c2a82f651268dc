"""An auto-patch between its arming and ``import torchvision``."""

import sys

import pytest
import torchvision

import deform_compat
from deform_compat import dormant
from deform_compat.operators.conv.samples import random_conv
from deform_compat.patching import operator_kernels
from deform_compat.settings import state
from tests.support.processes import run_code


@pytest.fixture
def import_torchvision(monkeypatch):
    """Arms ``backend=portable`` with torchvision hidden. The import brings the real one back."""

    class Returner:
        def find_spec(self, name, path=None, target=None):
            return type(torchvision.__spec__)(name, self) if name == "torchvision" else None

        def create_module(self, spec):
            return None

        def exec_module(self, module):
            sys.modules["torchvision"] = torchvision

    monkeypatch.delitem(sys.modules, "torchvision")
    monkeypatch.setenv("DEFORM_COMPAT", "backend=portable")
    dormant.start()
    place = next(n for n, finder in enumerate(sys.meta_path) if "import_hook" in finder.__module__)
    finders = [*sys.meta_path[: place + 1], Returner(), *sys.meta_path[place + 1 :]]
    monkeypatch.setattr(sys, "meta_path", finders)
    return lambda: __import__("torchvision")


def is_swapped():
    return torchvision.ops.deform_conv2d.__code__ is deform_compat.deform_conv2d.__code__


def test_settings_hold_while_it_waits_and_calls_stay_counted(import_torchvision):
    assert deform_compat.is_patched()
    assert not is_swapped()
    before = deform_compat.stats().get("portable", 0)
    deform_compat.deform_conv2d(*random_conv().tensors[:4], padding=1)
    import_torchvision()
    assert is_swapped()
    assert deform_compat.stats()["portable"] == before + 1


def test_unpatch_calls_it_off(import_torchvision):
    deform_compat.unpatch()
    import_torchvision()
    assert not deform_compat.is_patched()
    assert not is_swapped()
    assert state.settings is state.DEFAULTS


def test_patch_replaces_its_settings(import_torchvision):
    deform_compat.patch(fast=True, backend=None)
    assert is_swapped()
    assert (state.settings.fast, state.settings.backend) == (True, None)


def test_a_refused_patch_leaves_it_waiting(import_torchvision):
    with pytest.raises(ValueError, match="backend must be"):
        deform_compat.patch(backend="gpu")
    import_torchvision()
    assert is_swapped()


def test_patched_returns_to_its_settings(import_torchvision):
    with deform_compat.patched(fast=True, backend=None):
        assert state.settings.backend is None
    assert is_swapped()
    assert (state.settings.fast, state.settings.backend) == (False, "portable")


def test_a_failure_is_one_warning_and_leaves_torchvision(import_torchvision, monkeypatch):
    monkeypatch.setattr(operator_kernels, "register", lambda: 1 / 0)
    with pytest.warns(RuntimeWarning, match="could not patch torchvision") as caught:
        import_torchvision()
    assert len(caught) == 1
    assert not deform_compat.is_patched()
    assert not is_swapped()
    assert state.settings is state.DEFAULTS


def test_it_patches_at_once_if_torchvision_is_loaded():
    dormant.start(on_by_default=True)
    assert is_swapped()


def test_it_leaves_an_explicit_patch_alone():
    deform_compat.patch(fast=True)
    dormant.start(on_by_default=True)
    assert state.settings.fast


@pytest.mark.parametrize(("variable", "on"), [("", True), ("fast,extensions", True), ("no", False)])
def test_auto_imports_nothing_but_our_own_modules(variable, on):
    code = """
        import os, sys
        before = set(sys.modules)
        import deform_compat.auto
        print([name for name in sys.modules.keys() - before if "deform_compat" not in name])
        print(deform_compat.is_patched(), "torch" in sys.modules)
    """
    lines = run_code(code, env={"DEFORM_COMPAT": variable}).stdout.splitlines()
    assert lines == ["[]", f"{on} False"]


def test_extensions_come_and_go_without_torchvision():
    code = """
        from importlib.util import find_spec
        import deform_compat.auto
        assert "deform_compat" in find_spec("DCNv3").origin
        deform_compat.unpatch()
        assert find_spec("DCNv3") is None
    """
    run_code(code, env={"DEFORM_COMPAT": "extensions"})
