"""InternImage and mmcv wrap their extension in an autograd function with its own ``symbolic``."""

import importlib
import io
import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest
import torch
from torch import nn

import deform_compat
from deform_compat.export import force_decomposition
from tests.export import models
from tests.export.models import assert_same_function, build
from tests.export.onnx_files import WITHOUT_DYNAMO, count, default, legacy, onnx, runner
from tests.extensions.conftest import plant as plant
from tests.extensions.helpers import needs_jit, randomised
from tests.extensions.trees import COPIES, plant_attention
from tests.support.processes import run_code


class DCNv3Function(torch.autograd.Function):
    """A stand-in for InternImage's class of this name."""

    @staticmethod
    def forward(ctx, input, offset, mask):
        import DCNv3

        return DCNv3.dcnv3_forward(input, offset, mask, 3, 3, 1, 1, 1, 1, 1, 1, 2, 2, 1.0, 256)

    @staticmethod
    def symbolic(g, input, offset, mask):
        return g.op("mmdeploy::TRTDCNv3", input, offset, mask)


class Block(nn.Module):
    channels = 4

    def __init__(self):
        super().__init__()
        self.offset, self.mask = nn.Linear(4, 36), nn.Linear(4, 18)

    def forward(self, x):
        x = x.permute(0, 2, 3, 1)
        return DCNv3Function.apply(x, self.offset(x), self.mask(x))


@pytest.fixture(autouse=True)
def _supplied():
    deform_compat.patch(extensions=True)
    import DCNv3  # noqa: F401


def test_the_default_exporter_steps_into_the_function():
    model = build(Block)
    assert_same_function(runner(default(model, 20, dynamic=False)), model, [models.TRACED])


@pytest.fixture
def mmdeploy(monkeypatch):
    """A stand-in. That it has been imported is all that we look at."""
    monkeypatch.setitem(sys.modules, "mmdeploy", ModuleType("mmdeploy"))


def test_a_plain_export_writes_standard_nodes():
    model = build(Block)
    assert_same_function(runner(legacy(model, 17)), model)


def test_a_symbolic_that_was_assigned_later_stays(monkeypatch):
    def rewritten(g, input, offset, mask):
        return g.op("mmdeploy::Rewritten", input, offset, mask)

    monkeypatch.setattr(DCNv3Function, "symbolic", staticmethod(rewritten))
    assert count(legacy(build(Block), 17), "Rewritten") == 1
    monkeypatch.setattr(DCNv3Function, "symbolic", None)  # MMDeploy may leave this behind.
    assert_same_function(runner(legacy(build(Block), 17)), build(Block))


def test_a_symbolic_for_a_projects_own_plugin_stays(plant):
    source = ATTENTION.replace("class Layer", PLUGIN_SYMBOLIC + "class Layer")
    project = importlib.import_module(plant("project.py", source))
    file = io.BytesIO()
    torch.onnx.export(project.Layer(), project.inputs, file, **WITHOUT_DYNAMO)
    assert count(onnx.load_from_string(file.getvalue()), "MultiscaleDeformableAttnPlugin_TRT") == 1


def test_mmdeploy_keeps_its_node_unless_forced(mmdeploy):
    model = build(Block)
    with force_decomposition():
        assert_same_function(runner(legacy(model, 17)), model)
    assert count(legacy(model, 17), "TRTDCNv3") == 1


def test_forcing_hides_a_symbolic_from_its_own_thread_alone(mmdeploy):
    def nodes():
        return count(legacy(build(Block), 17), "TRTDCNv3")

    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()  # a thread that starts in the block may inherit its context
        with force_decomposition():
            assert (other.submit(nodes).result(), nodes()) == (1, 0)


def test_a_compiled_extension_keeps_its_symbolic(monkeypatch):
    deform_compat.unpatch()
    monkeypatch.setattr(sys.modules["DCNv3"], "__file__", "/site-packages/DCNv3.so")
    deform_compat.patch(extensions=True)
    with force_decomposition():
        assert count(legacy(build(Block), 17), "TRTDCNv3") == 1


@pytest.mark.parametrize("name", ["DeformConv2dPack", "ModulatedDeformConv2dPack"])
def test_mmcvs_own_layers(name):
    layer = getattr(pytest.importorskip("mmcv.ops", reason="mmcv-lite is not installed"), name)
    model = build(layer, 4, 6, 3, padding=1, deform_groups=2)
    model.conv_offset.reset_parameters()
    model.channels = 4
    assert_same_function(runner(default(model, 20, dynamic=False)), model, [models.TRACED])
    assert_same_function(runner(legacy(model, 17)), model)


PLUGIN_SYMBOLIC = """
    @staticmethod
    def symbolic(g, *arguments):
        return g.op("trt::MultiscaleDeformableAttnPlugin_TRT", *arguments[:5])

"""
ATTENTION = """
import torch
import MultiScaleDeformableAttention as MSDA

class MSDeformAttnFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, shapes, starts, locations, weights, step):
        ctx.step = step
        ctx.save_for_backward(value, shapes, starts, locations, weights)
        return MSDA.ms_deform_attn_forward(value, shapes, starts, locations, weights, step)

class Layer(torch.nn.Module):
    def forward(self, value, locations, weights):
        shapes, starts = torch.tensor([[3, 4], [2, 2]]), torch.tensor([0, 12])
        return MSDeformAttnFunction.apply(value, shapes, starts, locations, weights, 64)

torch.manual_seed(0)
inputs = torch.randn(2, 16, 2, 4), torch.rand(2, 5, 2, 2, 3, 2), torch.rand(2, 5, 2, 2, 3)
"""


@needs_jit
def test_traced_functions_are_saved_and_run_without_us(plant, tmp_path):
    project = importlib.import_module(plant("project.py", ATTENTION))
    image = torch.randn(2, 4, 6, 7)
    cases = [(project.Layer(), project.inputs), (build(Block), (image,))]
    if importlib.util.find_spec("mmcv"):
        ops = importlib.import_module("mmcv.ops")
        for layer in (ops.DeformConv2dPack, ops.ModulatedDeformConv2dPack):
            cases.append((randomised(layer(4, 6, 3, padding=1)), (image,)))
    for number, (model, inputs) in enumerate(cases):
        torch.jit.save(torch.jit.trace(model, inputs), tmp_path / f"{number}.pt")
        others = [tensor * 0.9 for tensor in inputs]
        torch.save((others, model(*others).detach()), tmp_path / f"{number}.data")
    run_code(
        f"""
        import sys, torch, torchvision
        for number in range({len(cases)}):
            inputs, expected = torch.load(f"{{number}}.data")
            torch.testing.assert_close(torch.jit.load(f"{{number}}.pt")(*inputs), expected)
        assert "project" not in sys.modules and "deform_compat.dispatch" not in sys.modules
        """,
        cwd=tmp_path,
    )


def test_the_legacy_exporter_in_a_program_without_torchvision(plant, tmp_path):
    plant("project.py", ATTENTION)
    run_code(
        """
        import deform_compat.auto, onnxruntime, project, torch
        old = {"dynamo": False} if torch.__version__ >= "2.5" else {}
        torch.onnx.export(project.Layer(), project.inputs, "layer.onnx", opset_version=17, **old)
        session = onnxruntime.InferenceSession("layer.onnx")
        inputs = [tensor * 0.9 for tensor in project.inputs]
        found = session.run(None, {i.name: t.numpy() for i, t in zip(session.get_inputs(), inputs)})
        torch.testing.assert_close(torch.from_numpy(found[0]), project.Layer()(*inputs))
        """,
        cwd=tmp_path,
        env={"DEFORM_COMPAT": "extensions"},
    )


@pytest.mark.parametrize("export", [legacy, default])
def test_forcing_takes_grid_sample_out_of_a_rebound_copy(plant, export):
    module = importlib.import_module(plant_attention(plant, COPIES["by_level"]))

    class Model(nn.Module):
        channels = 4

        def forward(self, x):
            pixels = x[:, :, :3, :4].flatten(2).unflatten(1, (2, 2))
            locations = pixels.transpose(1, 3)[..., None, :].sigmoid()
            return module.deformable_attention_core_func_v2(
                [pixels], [(3, 4)], locations, locations[..., 0], [1]
            )

    deform_compat.patch(fast=True)
    model = build(Model)
    assert count(export(model, 18, dynamic=False), "GridSample") == 1
    with force_decomposition():
        graph = export(model, 18, dynamic=False)
    assert count(graph, "GridSample") == 0
    assert_same_function(runner(graph), model, [models.TRACED])
