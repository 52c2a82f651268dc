"""torchvision_npu swaps the same function as it is imported. The patch must outlast that."""

import importlib
import sys

import pytest
import torchvision

import deform_compat
from tests.support.processes import run_code

STAND_IN = """
import torch, torchvision

def deform_conv2d(): ...

torchvision.ops.deform_conv2d = torchvision.ops.deform_conv.deform_conv2d = deform_conv2d
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "torchvision_npu.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    for home in (torchvision.ops, torchvision.ops.deform_conv):
        monkeypatch.setattr(home, "deform_conv2d", home.deform_conv2d)
    yield tmp_path
    deform_compat.unpatch()
    sys.modules.pop("torchvision_npu", None)


def in_place():
    return {torchvision.ops.deform_conv2d, torchvision.ops.deform_conv.deform_conv2d}


@pytest.mark.parametrize("patch_first", [False, True])
def test_the_patch_stays_and_unpatch_leaves_theirs(folder, patch_first):
    if patch_first:
        deform_compat.patch()
    theirs = importlib.import_module("torchvision_npu").deform_conv2d
    if not patch_first:
        deform_compat.patch()
    assert [function.__code__ for function in in_place()] == [deform_compat.deform_conv2d.__code__]
    deform_compat.unpatch()
    assert in_place() == {theirs}


def test_after_unpatch_its_import_is_left_alone(folder):
    deform_compat.patch()
    deform_compat.unpatch()
    theirs = importlib.import_module("torchvision_npu").deform_conv2d
    assert in_place() == {theirs}


def test_the_auto_patch_when_it_is_the_programs_first_import(folder):
    code = """
        import deform_compat.auto
        import torchvision_npu, torchvision, deform_compat

        assert torchvision.ops.deform_conv2d.__code__ is deform_compat.deform_conv2d.__code__
        """
    run_code(code, cwd=folder)
