"""ONNX files after a later tool has lowered their precision."""

import pytest
import torch

import deform_compat
from deform_compat.checking.comparison import relative_error
from deform_compat.cli.benchmarking.baselines import grid_sample_attention
from deform_compat.operators.attention.samples import random_attention
from tests.export import models
from tests.export.models import build, image
from tests.export.onnx_files import count, default, legacy, onnx, onnxruntime
from tests.support.processes import slow

WIDE = (1, 4, 1000)


@pytest.fixture(autouse=True)
def _patched():
    deform_compat.patch()


def int8_error(model, file, x, folder, keep=()):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": x.numpy()}])

        def get_next(self):
            return next(self.feeds, None)

    before, after = str(folder / "float.onnx"), str(folder / "int8.onnx")
    onnx.save(file, before)
    quantization.quantize_static(before, after, Reader(), nodes_to_exclude=list(keep))
    assert count(onnx.load(after), "QuantizeLinear") > 5
    (output,) = onnxruntime.InferenceSession(after).run(None, {"x": x.numpy()})
    return relative_error(torch.from_numpy(output), model(x).detach())


def float16_error(model, file, x, keep=()):
    """In onnx's own evaluator: ONNX Runtime's CPU kernels would compute in float32 all the same."""
    from onnx.reference import ReferenceEvaluator

    from examples.keep_coordinates import to_float16

    values = ReferenceEvaluator(to_float16(file, list(keep))).run(
        None, {"x": x.numpy()}, intermediate=True
    )
    assert sum(getattr(value, "dtype", None) == "float16" for value in values.values()) > 10
    return relative_error(torch.from_numpy(values[file.graph.output[0].name]), model(x).detach())


@pytest.mark.parametrize("kind", [models.Usual, models.UsualAggregation])
@pytest.mark.parametrize(
    ("exporter", "opset", "size"),
    [
        (legacy, 17, (8, 300)),
        slow(legacy, 17, (3000, 2)),
        slow(legacy, 17, (300, 300)),
        slow(legacy, 17, (200, 301)),
        slow(default, 18, (8, 300)),
    ],
)
def test_int8_on_a_map_of_any_size(tmp_path, exporter, opset, size, kind):
    model = build(kind)
    x = image(model, (1, *size))
    assert int8_error(model, exporter(model, opset, x, dynamic=False), x, tmp_path) < 0.06


@pytest.mark.parametrize("kind", [models.Usual, models.Aggregating])
@pytest.mark.parametrize(
    ("exporter", "opset", "shape", "dynamic"),
    [
        (legacy, 17, WIDE, False),
        slow(legacy, 17, (2, 5001, 3), True),
        slow(default, 18, WIDE, False),
    ],
)
def test_float16_on_a_wide_map(exporter, opset, shape, dynamic, kind):
    model = build(kind)
    x = image(model, shape)
    assert float16_error(model, exporter(model, opset, x, dynamic), x) < 4e-3


class Attention(torch.nn.Module):
    """Takes locations that no node before it has rounded. ``usual`` is the GridSample form."""

    def __init__(self, usual):
        super().__init__()
        levels = [(100, 134), (25, 34)]
        self.call = call = random_attention(batch=1, levels=levels, queries=60, heads=1, depth=2)
        self.function = lambda v, *rest: deform_compat.deform_attention(
            v, levels, *rest, points=[4, 4]
        )
        self.function = grid_sample_attention(call).function if usual else self.function

    def forward(self, x):
        return self.function(self.call.value, x, self.call.weights)


@pytest.mark.parametrize(("exporter", "opset"), [(legacy, 17), slow(default, 18)])
def test_attention_loses_no_more_than_the_grid_sample_form(tmp_path, exporter, opset):
    errors = []
    for model in (Attention(usual=False), Attention(usual=True)):
        x = model.call.locations
        file = exporter(model, opset, x, dynamic=False)
        # Rounding the input costs both the same, and would hide what each graph adds.
        in_float16 = float16_error(model, file, x.half().float())
        errors.append([int8_error(model, file, x, tmp_path), in_float16])
    assert all(ours <= usual for ours, usual in zip(*errors)), errors


@pytest.mark.parametrize(("exporter", "opset"), [(legacy, 17), slow(default, 18)])
def test_a_model_needs_its_own_coordinates_kept_in_float32(tmp_path, exporter, opset):
    from examples.keep_coordinates import coordinate_nodes

    model = build(models.Attending)
    x = image(model, (1, 4, 3001))
    file = exporter(model, opset, x, dynamic=False)
    keep, saved = coordinate_nodes(file.graph), file.SerializeToString()
    assert int8_error(model, file, x, tmp_path) > 0.3
    assert int8_error(model, file, x, tmp_path, keep) < 0.06
    assert float16_error(model, onnx.load_from_string(saved), x) > 0.05
    assert float16_error(model, onnx.load_from_string(saved), x, keep) < 4e-3
