import sys
import textwrap

import pytest
import torch
import torchvision

import deform_compat
from deform_compat.operators.conv.samples import random_conv
from deform_compat.patching import rescue
from tests.patching.broken_torchvision import with_unloadable_library, without_library
from tests.support.processes import run_code

CHECKS = """
import pytest, torch, torchvision, deform_compat
from deform_compat.operators.conv.samples import random_conv

tensors = [tensor.requires_grad_() for tensor in random_conv(dtype=torch.float64).tensors]

def results(function):
    output = function(*tensors[:4], padding=(1, 1), mask=tensors[4])
    return output, torch.autograd.grad(output.square().sum(), tensors)

def assert_right(function):
    torch.testing.assert_close(results(function), torch.load(EXPECTED))
    assert deform_compat.stats() and "native" not in deform_compat.stats()

def nms():
    torchvision.ops.nms(torch.zeros(1, 4), torch.zeros(1), 0.5)

assert_right(torchvision.ops.deform_conv2d)
"""


@pytest.fixture
def run_broken(tmp_path):
    """Compares with what the working torchvision of this process gives. Returns the warning."""
    tensors = [tensor.requires_grad_() for tensor in random_conv(dtype=torch.float64).tensors]
    output = torchvision.ops.deform_conv2d(*tensors[:4], padding=1, mask=tensors[4])
    expected = tmp_path / "expected.pt"
    torch.save((output.detach(), torch.autograd.grad(output.square().sum(), tensors)), expected)

    def run(before, after):
        head = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); EXPECTED = {str(expected)!r}"
        code = "\n".join([head, textwrap.dedent(before), CHECKS, textwrap.dedent(after)])
        lines = run_code(code).stderr.splitlines()
        (warning,) = [line for line in lines if "Warning: deform_compat: " in line]
        assert "pip uninstall torchvision" in warning
        return warning

    return run


def test_auto_patch_rescues_a_missing_library(run_broken, tmp_path):
    without_library(tmp_path)
    after = """
        with pytest.raises(RuntimeError, match="Couldn't load custom C.. ops"):
            nms()
        deform_compat.unpatch()
        early_alias = torchvision.ops.deform_conv2d
        with pytest.raises(RuntimeError, match="Couldn't load custom C.. ops"):
            results(early_alias)
        deform_compat.patch()
        assert_right(early_alias)
        if hasattr(torch.jit, "script"):  # torch 2.16 has dropped it
            assert_right(torch.jit.script(torchvision.ops.deform_conv2d))
        deform_compat.patch()
        assert_right(torch.compile(torchvision.ops.deform_conv2d, backend="aot_eager"))
    """
    assert "has no C++ library" in run_broken("import deform_compat.auto", after)


def test_patch_rescues_after_a_failed_import(run_broken, tmp_path):
    with_unloadable_library(tmp_path)
    before = """
        import deform_compat
        from deform_compat.operators.conv.samples import random_conv

        # Unpatched, this tries to import torchvision, and goes on without it.
        deform_compat.deform_conv2d(*random_conv().tensors[:4], padding=1)
        assert deform_compat.stats() and "native" not in deform_compat.stats()
        deform_compat.patch()
    """
    after = """
        route = deform_compat.explain(*tensors[:4], padding=1)
        assert route.declined["native"] == ["torchvision's C++ library is unusable"], route
        assert torchvision.extension and torchvision.models.resnet18
    """
    warning = run_broken(before, after)
    reason = {"linux": "invalid ELF header)", "win32": "[WinError 193]"}.get(sys.platform, "")
    assert f"does not load with torch {torch.__version__} ({reason}" in warning


@pytest.mark.skipif(
    torch.ops.torchvision._cuda_version() == -1, reason="this torchvision is not a CUDA build"
)
def test_patch_rescues_a_build_for_another_cuda(run_broken):
    before = """
        import torch, deform_compat
        torch.version.cuda = "99.0"
        deform_compat.patch()
    """
    after = """
        with pytest.raises(RuntimeError, match="compiled with different CUDA"):
            nms()
    """
    assert "was built for another CUDA than torch" in run_broken(before, after)


def test_a_working_torchvision_is_left_alone():
    deform_compat.patch()
    assert rescue.cause is None
    assert torchvision.ops.deform_conv._assert_has_ops is torchvision.extension._assert_has_ops
