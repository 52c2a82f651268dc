import doctest
import importlib
import sys
import types

import pytest
import torch

import deform_compat
from deform_compat.export import decomposition, force_decomposition, hooks
from tests.support.processes import run_code

LOWERING = "torch_tensorrt.dynamo.lowering"
needs_todays_exporter = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="this torch has an earlier dynamo exporter for ONNX"
)


@pytest.fixture
def write_tensorrt(tmp_path, monkeypatch):
    """Puts a stand-in for torch_tensorrt on the path, with this text as its lowering module."""

    def write(text):
        folder = tmp_path / "torch_tensorrt" / "dynamo" / "lowering"
        folder.mkdir(parents=True)
        for package in (folder.parent.parent, folder.parent):
            (package / "__init__.py").touch()
        (folder / "__init__.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    if "torch_tensorrt" in sys.modules:
        pytest.skip("the real torch_tensorrt is loaded")
    yield write
    for name in [name for name in sys.modules if name.startswith("torch_tensorrt")]:
        del sys.modules[name]


def lost_for_tensorrt():
    return [line for line in hooks.lost_features() if "TensorRT" in line]


def test_neither_patch_nor_info_imports_an_exporter():
    code = """
        import sys, torchvision, deform_compat
        before = set(sys.modules)  # old versions of torchvision import onnx themselves
        deform_compat.patch()
        deform_compat.export.hooks.lost_features()
        print({"onnx", "onnxscript", "tensorrt", "torch_tensorrt"} & set(sys.modules) - before)
    """
    assert run_code(code).stdout.strip() == "set()"


@needs_todays_exporter
def test_nothing_is_lost_on_this_torch():
    assert hooks.lost_features() == []


def test_torchs_global_table_is_left_alone():
    deform_compat.patch()
    assert not set(decomposition.table()) & set(torch._decomp.decomposition_table)


def test_unpatch_cancels_the_wait_for_tensorrt(write_tensorrt):
    write_tensorrt("TORCH_TRT_DECOMPOSITIONS = {}")
    deform_compat.patch()
    assert lost_for_tensorrt() == []
    deform_compat.unpatch()
    assert importlib.import_module(LOWERING).TORCH_TRT_DECOMPOSITIONS == {}


def test_a_decomposition_of_tensorrts_own_stays(write_tensorrt):
    write_tensorrt("TORCH_TRT_DECOMPOSITIONS = {}")
    theirs = importlib.import_module(LOWERING).TORCH_TRT_DECOMPOSITIONS
    theirs[torch.ops.torchvision.deform_conv2d.default] = print
    with deform_compat.patched():
        assert theirs.keys() == decomposition.table().keys()
    assert theirs == {torch.ops.torchvision.deform_conv2d.default: print}


def test_the_hooks_stay_until_both_the_patch_and_the_block_have_ended(write_tensorrt):
    write_tensorrt("TORCH_TRT_DECOMPOSITIONS = {}")
    theirs = importlib.import_module(LOWERING).TORCH_TRT_DECOMPOSITIONS
    with force_decomposition():
        deform_compat.patch()
    assert theirs.keys() == decomposition.table().keys()
    deform_compat.unpatch()
    assert theirs == {}


def test_a_moved_seam_is_reported_before_and_after_the_import(write_tensorrt):
    write_tensorrt("RENAMED = {}")
    deform_compat.patch()
    assert "has no torch_tensorrt.dynamo.lowering.TORCH_TRT" in lost_for_tensorrt()[0]
    assert "torch_tensorrt" not in sys.modules
    with pytest.warns(RuntimeWarning, match="could not patch torch_tensorrt"):
        importlib.import_module(LOWERING)
    assert "AttributeError" in lost_for_tensorrt()[0]


def test_patch_survives_a_moved_onnx_seam(monkeypatch):
    name = "torch.onnx._internal.exporter._fx_passes"
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    with pytest.warns(RuntimeWarning, match="decompose_with_registry"):
        deform_compat.patch()
    assert deform_compat.is_patched()
    assert [line for line in hooks.lost_features() if "dynamo=True" in line]


@needs_todays_exporter
def test_unpatch_unwraps_the_default_exporter():
    pytest.importorskip("onnxscript", reason="onnxscript is not installed")
    passes = importlib.import_module("torch.onnx._internal.exporter._fx_passes")
    original = passes.decompose_with_registry
    with deform_compat.patched():
        assert passes.decompose_with_registry is not original
    assert passes.decompose_with_registry is original


@pytest.mark.skipif(torch.__version__ < "2.9", reason="dynamo=True is not the default here")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_example_of_force_decomposition_runs_with_its_skipped_steps(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript", reason="onnxscript is not installed")
    monkeypatch.chdir(tmp_path)
    text = force_decomposition.__doc__.replace("# doctest: +SKIP", "")
    example = doctest.DocTestParser().get_doctest(text, {}, "force_decomposition", None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
    assert (tmp_path / "layer.onnx").exists()
