"""What ``as_functions()`` writes. tests/export/matrix has it on each layer."""

import importlib
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import deform_compat
from deform_compat.export import as_functions, force_decomposition
from tests.export import models, sessions
from tests.export.matrix import layers
from tests.export.models import assert_close, assert_same_function, build, image
from tests.export.onnx_files import count, default, legacy, onnx, run_with_library, runner
from tests.extensions.conftest import plant as plant
from tests.extensions.trees import COPIES, plant_attention
from tests.support.processes import slow

pytestmark = pytest.mark.filterwarnings("ignore")
each_exporter = pytest.mark.parametrize("export", [legacy, slow(default)])


class Scales(nn.Module):
    """An aggregation for each scale, one after another."""

    channels = 4

    def __init__(self, scales):
        super().__init__()
        self.scales = scales
        self.offset, self.mask = nn.Linear(4, 18), nn.Linear(4, 9)

    def forward(self, x):
        x = x.permute(0, 2, 3, 1)
        offset, mask = self.offset(x), self.mask(x).softmax(-1)
        for scale in self.scales:
            options = {"kernel_size": 3, "padding": 1, "offset_scale": scale}
            x = deform_compat.deform_aggregate(x, offset, mask, **options)
        return x


def names_in(file):
    return [function.name for function in file.functions]


def assert_our_kernel_runs(file, model, nodes, shape=models.OTHER_SHAPES[0]):
    output, ran = run_with_library(file, {"x": image(model, shape)})
    assert len(ran) == nodes
    assert_close(output, model(image(model, shape)).detach())


@each_exporter
def test_equal_layers_share_a_function_and_others_do_not(export):
    model = build(Scales, [1.0, 2.0, 1.0])
    with as_functions():
        file = export(model, 18)
    assert names_in(file) == ["DeformAggregate_0", "DeformAggregate_1"]
    assert_same_function(runner(file), model)
    assert_our_kernel_runs(file, model, nodes=3)


@pytest.mark.exports
def test_layers_past_the_names_that_the_library_knows_still_run():
    model = build(Scales, [1 + step / 64 for step in range(34)])
    with as_functions():
        file = legacy(model, 17)
    assert len(file.functions) == 34
    assert_our_kernel_runs(file, model, nodes=32)


def test_each_file_numbers_its_own_functions_and_a_plain_export_has_none():
    with as_functions():
        files = [legacy(build(Scales, [scale]), 15) for scale in (1.0, 2.0)]
    assert [names_in(file) for file in files] == [["DeformAggregate_0"]] * 2
    deform_compat.patch()
    assert names_in(legacy(build(Scales, [1.0]), 15)) == []


def test_it_acts_in_its_own_thread_alone():
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()  # A thread that starts in the block may inherit its context.
        with as_functions():
            assert names_in(other.submit(legacy, build(Scales, [1.0]), 17).result()) == []


def test_a_convolution_is_written_as_without_it():
    model = build(models.Usual)
    with as_functions():
        assert count(legacy(model, 19), "DeformConv") == 1
        with force_decomposition():
            assert count(legacy(model, 19), "DeformConv") == 0


@models.needs_jit
def test_a_trace_in_the_block_holds_nothing_of_ours():
    model = build(Scales, [1.0])
    with as_functions():
        assert "deform_compat::" not in str(torch.jit.trace(model, image(model)).inlined_graph)


def test_an_opset_without_functions_is_refused():
    with as_functions(), pytest.raises(RuntimeError, match="needs ONNX opset 15"):
        legacy(build(Scales, [1.0]), 14)
    with as_functions(), pytest.raises(RuntimeError, match="needs opset 18"):
        default(build(Scales, [1.0]), 17)


def test_a_failed_export_leaves_no_function_in_the_next_file():
    class Failing(Scales):
        def forward(self, x):
            return torch.fft.fft(super().forward(x)).real

    with as_functions():
        with pytest.raises(RuntimeError, match="fft"):
            legacy(build(Failing, [1.0]), 17)
        assert names_in(legacy(build(models.Usual), 17)) == []


def test_a_symbolic_of_the_users_stays_on_a_convolution(monkeypatch):
    deform_compat.patch(extensions=True)
    model = layers.build("own_dcnv2")
    symbolic = staticmethod(lambda g, *tensors: g.op("mine::Deformable", *tensors))
    monkeypatch.setattr(layers.project().Dcnv2, "symbolic", symbolic, raising=False)
    with as_functions():
        assert count(legacy(model, 19), "Deformable") == 1


@each_exporter
def test_it_reaches_a_copy_that_we_took_over(plant, export):
    module = importlib.import_module(plant_attention(plant, COPIES["by_level"]))

    class Model(nn.Module):
        channels = 4

        def forward(self, x):
            pixels = x.flatten(2).reshape(x.shape[0], 2, 2, -1)
            locations = pixels.transpose(1, 3)[..., None, :].sigmoid()
            return module.deformable_attention_core_func_v2(
                [pixels], [(x.shape[2], x.shape[3])], locations, locations[..., 0], [1]
            )

    deform_compat.patch(fast=True)
    model = build(Model)
    with as_functions():
        file = export(model, 18)
    assert (names_in(file), count(file, "GridSample")) == (["DeformAttention_0"], 0)
    assert_same_function(runner(file), model)
    assert_our_kernel_runs(file, model, nodes=1)


@pytest.mark.exports
def test_the_default_exporter_saves_verifies_and_optimises_with_them(tmp_path):
    model = build(models.Attending)
    file = io.BytesIO()
    with as_functions():
        options = {"input_names": ["x"], "verify": True, "report": True, "artifacts_dir": tmp_path}
        program = torch.onnx.export(model, (image(model),), tmp_path / "model.onnx", **options)
        torch.onnx.export(model, (image(model),), file, input_names=["x"])
    (report,) = tmp_path.glob("*.md")
    assert "✅ Validate model output accuracy" in report.read_text()
    program.optimize()
    saved = [onnx.load(tmp_path / "model.onnx"), onnx.load_from_string(file.getvalue())]
    for one in (*saved, program.model_proto):
        assert_our_kernel_runs(one, model, nodes=1, shape=models.TRACED)


@pytest.mark.exports
@pytest.mark.parametrize("export", [legacy, default])
@pytest.mark.parametrize("kind", [models.Attending, models.UsualAggregation])
def test_a_file_still_runs_after_a_conversion_to_float16_or_int8(export, kind, tmp_path):
    from onnxruntime import quantization
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = build(kind)
    with as_functions():
        file = export(model, 18, dynamic=False)
    quantization.quantize_dynamic(file, tmp_path / "int8.onnx")
    halved = convert_float_to_float16(file, keep_io_types=True)
    for converted in (halved, onnx.load(tmp_path / "int8.onnx")):
        output, ran = run_with_library(converted, {"x": image(model)})
        assert len(ran) == 1
        torch.testing.assert_close(output, model(image(model)).detach(), rtol=0, atol=0.1)
        stock, _ = sessions.run(converted.SerializeToString(), {"x": image(model).numpy()})
        torch.testing.assert_close(output, torch.from_numpy(stock), rtol=0, atol=0.01)
