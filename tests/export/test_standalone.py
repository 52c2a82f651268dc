"""Traces and exported programs that must load with neither us nor torchvision."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import deform_compat
from deform_compat.export import force_decomposition
from tests.export import models
from tests.export.matrix import layers
from tests.export.models import assert_same_function, build, image, needs_jit
from tests.support.processes import run_code

pytestmark = [needs_jit, pytest.mark.filterwarnings("ignore")]
needs_export = pytest.mark.skipif(torch.__version__ < "2.9", reason="torch.export is too young")

LOAD_ALONE = """
import pathlib, sys, torch
files = sorted(pathlib.Path().glob("*.pt*"))
for file in files:
    model = torch.jit.load(file) if file.suffix == ".pt" else torch.export.load(file).module()
    x, expected = torch.load(file.with_suffix(".data"))
    torch.testing.assert_close(model(x), expected, rtol=1e-5, atol=2e-5)
assert files and not {"torchvision", "deform_compat.dispatch"} & set(sys.modules)
"""


def save_expected(model, file):
    x = -image(model)
    torch.save((x, model(x).detach()), file.with_suffix(".data"))


def trace_text(model):
    return str(torch.jit.trace(model, image(model), check_trace=False).inlined_graph)


@needs_export
def test_forced_graphs_load_without_torchvision(tmp_path):
    model = build(models.Modulated)
    deform_compat.patch()
    with force_decomposition():
        torch.jit.trace(model, image(model)).save(tmp_path / "model.pt")
        torch.export.save(torch.export.export(model, (image(model),)), tmp_path / "model.pt2")
    save_expected(model, tmp_path / "model.pt")
    run_code(LOAD_ALONE, cwd=tmp_path)


@pytest.mark.parametrize("kind", [models.Modulated, models.EarlyName])
def test_forcing_needs_no_patch_and_ends_with_its_block(kind):
    model = build(kind)
    usual_class = type(torch.ops.torchvision.deform_conv2d)
    eager = model(image(model))
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()  # A thread that starts in the block may inherit its context.
        with force_decomposition():
            traced = torch.jit.trace(model, image(model))
            assert "torchvision::" in other.submit(trace_text, model).result()
            assert torch.equal(model(image(model)), eager)
    assert "torchvision::" not in str(traced.inlined_graph)
    assert_same_function(traced, model)
    assert type(torch.ops.torchvision.deform_conv2d) is usual_class
    assert "torchvision::" in trace_text(model)


def test_a_projects_own_dcnv4_functions_are_saved_and_load_without_us(tmp_path):
    deform_compat.patch(extensions=True)
    importlib.import_module("DCNv4")
    for number, name in enumerate(["own_dcnv4-softmax=True", "own_flash_attention"]):
        model = layers.build(name)
        torch.jit.trace(model, image(model)).save(tmp_path / f"{number}.pt")
        save_expected(model, tmp_path / f"{number}.pt")
    run_code(LOAD_ALONE, cwd=tmp_path)
