import os

import torch
import torchvision

import deform_compat
from deform_compat.cli.main import main
from deform_compat.core import old_torch
from deform_compat.core.dtypes import FLOAT_DTYPES, dtype_name
from deform_compat.operators.conv.samples import random_conv
from deform_compat.settings import environment
from tests.patching.broken_torchvision import with_unloadable_library
from tests.support.processes import ROOT, run_python


def info(capsys):
    assert main(["info"]) == 0
    return capsys.readouterr().out


def info_with(folder):
    env = {"PYTHONPATH": f"{ROOT}{os.pathsep}{folder}"}
    return run_python("-m", "deform_compat", "info", env=env).stdout


def test_versions_and_the_routes_that_calls_take(capsys):
    report = info(capsys)
    assert f"torch {torch.__version__}\n  torchvision {torchvision.__version__}" in report
    assert "could not find out" not in report
    assert "native declined: torchvision has no bfloat16 kernel" in report
    for fast, title in ((False, "cpu, deform_conv2d\n"), (True, "cpu, deform_conv2d, fast\n")):
        block = report.partition(title)[2].partition("\n  cpu, ")[0]
        for dtype in FLOAT_DTYPES:
            deform_compat.patch(fast=fast)
            torchvision.ops.deform_conv2d(*random_conv(dtype=dtype).tensors[:4], padding=1)
            (backend,) = deform_compat.stats()
            assert f"{dtype_name(dtype)}: runs on {backend}" in block


def test_the_variable_and_its_faults(capsys, monkeypatch):
    monkeypatch.setattr(environment, "complaints", [])
    monkeypatch.setenv("DEFORM_COMPAT", "Backend=Native,fats")
    report = info(capsys)
    assert "DEFORM_COMPAT: backend=native" in report
    assert "unknown word 'fats'" in report
    assert "bfloat16: unavailable: No back end can run" in report


def test_a_foreign_function(capsys, monkeypatch):
    monkeypatch.setattr(torchvision.ops, "deform_conv2d", lambda: None)
    assert f"deform_conv2d was replaced by {__name__}" in info(capsys)


def test_lost_features(capsys, monkeypatch):
    monkeypatch.setattr(old_torch, "lost_features", lambda: ["levitation"])
    assert "  levitation\n" in info(capsys)


def test_a_fault_in_one_section_spares_the_rest(capsys, monkeypatch):
    monkeypatch.setattr(old_torch, "lost_features", lambda: 1 / 0)
    assert "runs on native" in info(capsys).partition("could not find out: ZeroDivisionError")[2]


def test_a_mismatched_torchvision(tmp_path):
    with_unloadable_library(tmp_path)
    report = info_with(tmp_path)
    assert "rescued: the C++ library of torchvision does not load" in report
    assert "native declined: torchvision's C++ library is unusable" in report
    assert "could not find out" not in report


def test_a_torch_that_does_not_import(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open')")
    report = info_with(tmp_path)
    assert "does not import: OSError: libcudnn.so.9" in report
    assert "Auto-patch" in report
