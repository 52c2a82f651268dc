import functools
import io
import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision
from torch import nn

import deform_compat
from deform_compat.export import force_decomposition
from tests.export import models
from tests.export.matrix import layers
from tests.export.models import assert_close, assert_same_function, build, image
from tests.export.onnx_files import WITHOUT_DYNAMO, count, default, legacy, onnx, runner


@pytest.fixture(autouse=True)
def _patched():
    deform_compat.patch(extensions=True)


@functools.cache
def exported(exporter, opset, kind):
    return exporter(build(kind), opset)


def assert_exports(exporter, opset, kind, nodes):
    file = exported(exporter, opset, kind)
    assert {entry.domain: entry.version for entry in file.opset_import}[""] == opset
    assert count(file, "DeformConv") == nodes
    assert_same_function(runner(file), build(kind))


@pytest.mark.parametrize("kind", [models.Unmodulated, models.Modulated])
@pytest.mark.parametrize(
    ("exporter", "opset"), [(default, 18), (default, 20), (legacy, 11), (legacy, 17), (legacy, 19)]
)
def test_a_node_from_opset_19_and_the_decomposition_below(exporter, opset, kind):
    assert_exports(exporter, opset, kind, nodes=opset >= 19)


@pytest.mark.parametrize("kind", [models.EarlyName, models.SamePadding, models.Pointwise])
@pytest.mark.parametrize("opset", [11, 19])
def test_other_ways_to_call_it(opset, kind):
    assert_exports(legacy, opset, kind, nodes=opset >= 19)


@pytest.mark.parametrize("opset", [11, 19])
def test_the_aggregation_is_decomposed_without_tracer_warnings(opset):
    if opset == 19:
        deform_compat.unpatch()  # it needs no hook
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        assert_exports(legacy, opset, models.Aggregating, nodes=0)


@pytest.mark.parametrize("opset", [11, 19])
def test_the_supplied_modules_in_the_legacy_exporter(opset):
    assert_exports(legacy, opset, models.Supplied, nodes=opset >= 19)


def test_the_supplied_modules_in_the_default_exporter():
    model = build(models.Supplied)
    file = default(model, 20, dynamic=False)
    assert count(file, "DeformConv") == 1
    assert_same_function(runner(file), model, [models.TRACED])


class Stacked(nn.Module):
    """The second layer needs its channels from the first, and the rest need whole shapes."""

    channels = 12

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(models.Modulated(), models.Unmodulated(), nn.InstanceNorm2d(5))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("opset", [11, 19])
@pytest.mark.parametrize(
    "capture",
    ["none", *[pytest.param(name, marks=models.needs_jit) for name in ("script", "trace")]],
)
def test_stacked_layers_in_scripted_and_traced_modules(capture, opset):
    model = captured = build(Stacked)
    if capture != "none":
        script = capture == "script"
        captured = torch.jit.script(model) if script else torch.jit.trace(model, image(model))
    file = legacy(captured, opset, image(model))
    assert count(file, "DeformConv") == 2 * (opset >= 19)
    torch.testing.assert_close(
        runner(file)(image(model, (3, 14, 7))), model(image(model, (3, 14, 7))), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("opset", [11, 19])
def test_static_shapes_survive_the_layer(opset):
    model = nn.Sequential(build(models.Unmodulated), nn.AdaptiveAvgPool2d(3)).eval()
    example = image(model[0])
    file = legacy(model, opset, example, dynamic=False)
    assert [d.dim_value for d in file.graph.output[0].type.tensor_type.shape.dim] == [2, 5, 3, 3]
    assert_close(runner(file)(example), model(example))


@pytest.mark.parametrize(("exporter", "opset"), [(default, 20), (legacy, 19)])
@pytest.mark.slow
def test_forcing_needs_no_patch_and_a_batch_of_one_stays_free(exporter, opset):
    deform_compat.unpatch()
    model = build(models.EarlyName)
    with force_decomposition():
        file = exporter(model, opset, image(model, (1, 9, 12)))
    assert count(file, "DeformConv") == 0
    assert_same_function(runner(file), model)


def test_forcing_ends_with_its_block():
    with force_decomposition():
        pass
    assert count(legacy(build(models.Unmodulated), 19), "DeformConv") == 1


def test_forcing_affects_only_its_own_thread():
    def nodes():
        return count(legacy(build(models.Unmodulated), 19), "DeformConv")

    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()  # a thread that starts in the block may inherit its context
        with force_decomposition():
            assert (other.submit(nodes).result(), nodes()) == (1, 0)


class Packed(nn.Module):
    """Takes the image and its offsets as one tensor, so that a test can choose the offsets."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2, 1, 1))

    def forward(self, x):
        convolved = deform_compat.deform_conv2d(x[:, :2], x[:, 2:], self.weight)
        x = x.permute(0, 2, 3, 1)
        ones = torch.ones_like(x[..., :1])
        summed = deform_compat.deform_aggregate(x[..., :2], x[..., 2:], ones, kernel_size=1)
        return torch.cat([convolved, summed.permute(0, 3, 1, 2)], dim=1)


def wild_offsets():
    wild = [math.nan, math.inf, -math.inf, 1e10, -1e10, 2.0**31, 2.0**63, -1.0, 0.5]
    x = torch.rand(1, 4, 9, 9, generator=torch.Generator().manual_seed(0))
    x[0, 2], x[0, 3] = torch.meshgrid(torch.tensor(wild), torch.tensor(wild), indexing="ij")
    return x


@pytest.mark.parametrize(("exporter", "opset"), [(default, 18), (legacy, 11), (legacy, 17)])
def test_nan_and_huge_offsets_stay_in_range(exporter, opset):
    model, x = build(Packed), wild_offsets()
    expected = model(x)
    assert torch.equal(expected.isnan(), x[:, 2:].isnan().any(1, keepdim=True).expand_as(expected))
    actual = runner(exporter(model, opset, torch.zeros_like(x), dynamic=False))(x)
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_half_precision_keeps_float32_coordinates():
    model = build(Packed).half()
    x = torch.rand(1, 4, 2, 3000, generator=torch.Generator().manual_seed(0)).half()
    actual = runner(legacy(model, 17, x))(x)
    torch.testing.assert_close(actual, model.float()(x.float()).half(), rtol=0, atol=4e-3)


def test_a_symbolic_of_the_users_wins():
    name = "torchvision::deform_conv2d"
    torch.onnx.register_custom_op_symbolic(name, lambda g, x, *rest: g.op("theirs::Op", x), 1)
    try:
        assert count(legacy(build(models.Unmodulated), 19), "Op") == 1
    finally:
        torch.onnx.unregister_custom_op_symbolic(name, 1)


def test_a_translation_of_the_users_wins():
    op = pytest.importorskip("onnxscript", reason="onnxscript is not installed").opset18

    def translation(input, weight, *rest):
        return op.Conv(op.Sin(input), weight, pads=[1] * 4)

    table = {torch.ops.torchvision.deform_conv2d.default: translation}
    file = default(build(models.Unmodulated), 18, dynamic=False, custom_translation_table=table)
    assert count(file, "Sin") == 1


def test_unpatch_restores_the_exporters_own_error():
    deform_compat.unpatch()
    with pytest.raises(torch.onnx.errors.UnsupportedOperatorError, match="deform_conv2d"):
        legacy(build(models.Unmodulated), 19)


def test_an_opset_that_is_too_old_is_named():
    with pytest.raises(RuntimeError, match="opset 11 or later, got 10"):
        legacy(build(models.Unmodulated), 10)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_free_channels_are_refused_with_advice():
    model = build(models.Unmodulated)
    options = {"opset_version": 17, "input_names": ["x"], "dynamic_axes": {"x": {1: "channels"}}}
    options |= WITHOUT_DYNAMO
    with pytest.raises(RuntimeError, match=r"ONNX export of a deformable layer needs input.shape"):
        torch.onnx.export(model, (image(model),), io.BytesIO(), **options)


class ComputedStride(models.Unmodulated):
    def forward(self, x):
        stride, weight = (x.shape[0] // 2, 1), self.deform.weight
        return torchvision.ops.deform_conv2d(x, self.offset(x), weight, None, stride, (1, 1))


@models.needs_jit
@pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")
def test_a_stride_that_a_scripted_model_computes_is_refused():
    model = build(ComputedStride)
    with pytest.raises(RuntimeError, match="deformable layer needs a constant stride"):
        legacy(torch.jit.script(model), 17, image(model))


@pytest.fixture(scope="module")
def onnx_cases():
    """Importing the module records its cases, where collect_testcases would build every one."""
    from onnx.backend.test.case import node
    from onnx.backend.test.case.node import deformconv  # noqa: F401

    return [case for case in node._NodeTestCases if "deform_conv" in case.name]


@pytest.mark.parametrize("backend", ["native", "cpu", "portable"])
def test_the_onnx_packages_own_cases(onnx_cases, backend):
    deform_compat.patch(backend=backend)
    for case in onnx_cases:
        (node,), ((inputs, (expected,)),) = case.model.graph.node, case.data_sets
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        x, weight, offset, bias, mask = [*map(torch.tensor, inputs), None, None][:5]
        padding = attributes["pads"][:2]
        actual = deform_compat.deform_conv2d(x, offset, weight, bias, padding=padding, mask=mask)
        assert_close(actual, torch.tensor(expected))
    assert deform_compat.stats() == {backend: 4}


@pytest.mark.parametrize("rank", ["conv1d", "conv3d"])
def test_other_ranks_need_no_mask_and_no_bias(rank):
    model = layers.build(f"{rank}-bias=False-mask=False")
    assert_same_function(runner(legacy(model, 17)), model)


def test_a_tensor_that_the_legacy_exporter_promotes_to_float64():
    """Deformable-DETR in transformers has such locations. To torch, they are float32."""

    class Model(models.UsualAggregation):
        def forward(self, x):
            x = x.permute(0, 2, 3, 1)
            ramp = torch.linspace(0.5, x.shape[2] - 0.5, x.shape[2])
            offset = ramp[:, None].expand_as(self.offset(x))
            return deform_compat.deform_aggregate(x, offset, self.mask(x), kernel_size=3, padding=1)

    model = build(Model)
    assert_same_function(runner(legacy(model, 17, dynamic=False)), model, [models.TRACED])
