"""Lowered programs and ONNX files in other runtimes: python dev.py exports."""

import pytest
import torch

import deform_compat
from deform_compat.export import lower
from tests.export import models
from tests.export.matrix import layers
from tests.export.models import assert_close, assert_same_function, build, image
from tests.export.onnx_files import count, legacy
from tests.export.runtimes import core_ml_operations, in_executorch, in_openvino

pytestmark = pytest.mark.exports
KINDS = [models.Modulated, models.Aggregating, models.Attending]
every_operator = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def _patched():
    deform_compat.patch()


def lowered(model, x, **options):
    return lower(torch.export.export(model, (x,), **options))


def assert_positions_stay_integers(operations, distances=0):
    from coremltools.converters.mil.mil import types

    casts = [op for op in operations if op.op_type == "cast"]
    assert any(op.op_type == "floor" and op.x.dtype == types.fp16 for op in operations)
    to_floats = [op for op in casts if types.is_int(op.x.dtype) and op.dtype.val.startswith("fp")]
    assert len(to_floats) == distances
    reads = [op for op in operations if op.op_type == "gather" and op.x.shape[0] > 2**16]
    assert {op.indices.dtype for op in reads} == {types.int32}


@pytest.mark.parametrize("kind", [models.Usual, *KINDS])
def test_core_ml_converts(kind):
    model = build(kind)
    operations = core_ml_operations(lowered(model, image(model, (1, 70, 1000))))
    # Attention works out each axis's distance from a pixel nearby in integers.
    assert_positions_stay_integers(operations, distances=2 * (kind is models.Attending))


@pytest.mark.parametrize("kind", [models.Modulated, models.Aggregating])
def test_core_ml_converts_a_traced_fx_graph(kind):
    import coremltools

    model = build(kind)
    x = image(model, (1, 70, 1000))
    traced = torch.jit.trace(lower(torch.fx.symbolic_trace(model), x), x)
    inputs = [coremltools.TensorType(shape=x.shape)]
    assert_positions_stay_integers(core_ml_operations(traced, inputs=inputs))


@pytest.mark.parametrize("kind", [models.Modulated, models.Aggregating])
def test_core_ml_converts_free_sizes_in_float32(kind):
    import coremltools

    model = build(kind)
    sizes = {axis: torch.export.Dim(f"axis{axis}", min=6, max=999) for axis in (2, 3)}
    program = lowered(model, image(model), dynamic_shapes=(sizes,))
    operations = core_ml_operations(program, compute_precision=coremltools.precision.FLOAT32)
    assert sum(op.op_type == "floor" for op in operations) == 2


@every_operator
@pytest.mark.parametrize("xnnpack", [False, True])
def test_executorch_runs(xnnpack, kind):
    model = build(kind)
    run = in_executorch(lowered(model, image(model)), xnnpack)
    x = 2 * image(model).flip(0)
    assert_close(run(x), model(x).detach())


@pytest.mark.parametrize(
    ("kind", "opset"),
    [
        (models.Modulated, 19),
        *[(k, 17) for k in KINDS],
    ],
)
def test_openvino_runs_an_onnx_file(kind, opset):
    model = build(kind)
    file = legacy(model, opset)
    assert count(file, "DeformConv") == (opset >= 19)
    assert_same_function(in_openvino(file), model)


@every_operator
def test_openvino_runs_a_lowered_program(kind):
    model = build(kind)
    assert_same_function(in_openvino(lowered(model, image(model))), model, [models.TRACED])


@every_operator
def test_aotinductor_runs(tmp_path, kind):
    model = build(kind)
    package = torch._inductor.aoti_compile_and_package(
        lowered(model, image(model)), package_path=str(tmp_path / "model.pt2")
    )
    compiled = torch._inductor.aoti_load_package(package)
    assert_same_function(compiled, model, [models.TRACED])
    x = image(model)
    x[0, 0, 2, 3], x[1, 0, 5, 5] = torch.nan, 1e30  # and so the offsets near them
    assert torch.equal(compiled(x).isnan()[0], lowered(model, x).module()(x).isnan()[0])


def test_core_ml_converts_a_line():
    model = layers.build("conv1d-bias=True-mask=True")
    assert_positions_stay_integers(core_ml_operations(lowered(model, image(model, (1, 1, 70000)))))
