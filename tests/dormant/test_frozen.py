"""A program built with the real PyInstaller."""

import sys
import sysconfig

import pytest

from tests.support.processes import ROOT, run_program, run_python

PROGRAM = """
import ctypes.util, ctypes.wintypes, sys  # torch needs them, and the frozen ctypes comes first
sys.path[:] = [*sys.argv[1:-1], *sys.path, *sys.argv[1:][-1:]]
import torch, torchvision, deform_compat

assert deform_compat.__file__.startswith(sys._MEIPASS)
deform_compat.patch(fast=True, extensions=True)
dcn_v2 = __import__("dcn_v2")
dcn_v2.DCN(2, 2, 3, 1, 1)(torch.rand(1, 2, 4, 4)).sum().backward()
torchvision.ops.DeformConv2d(2, 2, 1)(torch.rand(1, 2, 4, 4), torch.rand(1, 2, 4, 4))
print(deform_compat.stats())
"""


@pytest.mark.slow
@pytest.mark.parametrize("with_torch", [False, True])
def test_it_runs_on_our_kernel(tmp_path, with_torch):
    """Freezing torch takes minutes, so the quick case finds it, and what it needs, in place."""
    pytest.importorskip("PyInstaller", reason="PyInstaller is not installed")
    (tmp_path / "program.py").write_text(PROGRAM)
    left_out = ["triton", "torch_tensorrt", "transformers", "onnx", "onnxscript", "pytest"]
    if not with_torch:
        left_out += ["torch", "torchvision", "numpy", "setuptools", "pkg_resources"]
    options = [f"--exclude-module={name}" for name in left_out]
    run_python("-m", "PyInstaller", "program.py", f"--paths={ROOT}", *options, cwd=tmp_path)
    standard = [sysconfig.get_path("stdlib"), *(path for path in sys.path if "lib-dynload" in path)]
    folders = [] if with_torch else [*standard, sysconfig.get_path("purelib")]
    result = run_program(tmp_path / "dist/program/program", *folders)
    assert result.stdout.strip() == "{'cpu': 2}", result.stderr
