import copy
import operator
import pickle
import runpy

import pytest
import torch
import torchvision
from torch import fx, nn
from torchvision.models.feature_extraction import create_feature_extractor

import deform_compat
from deform_compat.export import lower
from deform_compat.native.torchvision_op import arguments_of
from deform_compat.operators.conv.samples import random_conv
from tests.export import models
from tests.export.models import assert_close, assert_same_function, build, image
from tests.support.calls import ran_on
from tests.support.processes import ROOT

PUBLIC = (deform_compat.deform_conv2d, deform_compat.deform_aggregate)


@pytest.fixture(autouse=True)
def _patched():
    deform_compat.patch(extensions=True)


def leaves(module):
    return [node for node in module.graph.nodes if node.target in PUBLIC]


def assert_lowered(lowered, model, shapes=models.OTHER_SHAPES):
    """It computes the same, and reaches no back end to do so."""
    assert_same_function(lowered, model, shapes)
    before = deform_compat.stats()
    lowered(image(model))
    assert deform_compat.stats() == before


def test_a_layer_is_one_node_with_its_arguments_in_order():
    model = build(models.Modulated)
    traced = fx.symbolic_trace(model)
    (node,) = leaves(traced)
    assert node.target is deform_compat.deform_conv2d
    assert [getattr(argument, "name", argument) for argument in node.args] == [
        *("x", "mul", "deform_weight", "deform_bias"),
        *((2, 1), (1, 2), (1, 2), "sigmoid"),
    ]
    assert not node.kwargs
    with ran_on("native"):
        output = traced(image(model))
    assert_close(output, model(image(model)))


def test_the_aggregation_is_one_node_with_every_option_named():
    model = build(models.Aggregating)
    traced = fx.symbolic_trace(model)
    (node,) = leaves(traced)
    assert node.target is deform_compat.deform_aggregate
    assert len(node.args) == 3
    assert node.kwargs == {
        **{"kernel_size": (3, 5), "stride": (1, 2), "padding": (1, 2), "dilation": 1},
        **{"groups": 2, "offset_scale": 1.5, "remove_center": True},
    }
    assert_same_function(traced, model)


@pytest.mark.parametrize("name", ["input", "offset", "weight", "bias", "mask", "padding"])
def test_any_one_argument_may_be_the_traced_one(name):
    deform_compat.unpatch()
    call = random_conv()
    arguments = {**dict(zip(call._fields, call.tensors)), "padding": 1}
    traced = fx.symbolic_trace(lambda x: deform_compat.deform_conv2d(**{**arguments, name: x}))
    assert len(leaves(traced)) == 1
    assert_close(traced(arguments[name]), deform_compat.deform_conv2d(**arguments))


@pytest.mark.parametrize("kind", [models.Modulated, models.Aggregating])
def test_a_traced_module_can_be_copied_pickled_and_traced_again(kind):
    model = build(kind)
    traced = fx.symbolic_trace(model)
    for again in (copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), fx.symbolic_trace):
        assert len(leaves(again(traced))) == 1
        assert_same_function(again(traced), model)


def test_a_feature_extractor_works_and_lowers():
    model = build(models.Modulated)
    extractor = create_feature_extractor(model, ["deform"])
    assert_same_function(lambda x: extractor(x)["deform"], model)
    lowered = lower(extractor, image(model))
    assert_lowered(lambda x: lowered(x)["deform"], model)


@pytest.mark.parametrize("kind", [models.Modulated, models.SamePadding, models.Aggregating])
def test_a_lowered_module_holds_core_aten_and_takes_any_size_and_layout(kind):
    model = build(kind)
    traced = fx.symbolic_trace(model)
    lowered = lower(traced, (image(model, (1, 8, 8)),))
    assert_lowered(lowered, model, [*models.OTHER_SHAPES, (2, 1, 1), (1, 1, 5)])
    strided = image(model).contiguous(memory_format=torch.channels_last)
    assert_close(lowered(strided), model(strided))
    assert len(leaves(traced)) == 1

    added = {node.target for node in lowered.graph.nodes} - {n.target for n in traced.graph.nodes}
    for target in added - {operator.add, operator.sub, operator.mul, torch.ops.aten.sym_size}:
        assert torch.Tag.core in target.tags or torch.__version__ < "2.6", target
    run = fx.Interpreter(lowered, garbage_collect_values=False)
    run.run(image(model))
    assert max(getattr(value, "ndim", 0) for value in run.env.values()) == 5


def test_the_supplied_modules_lower():
    model = build(models.Supplied)
    lowered = lower(fx.symbolic_trace(model), image(model))
    assert_lowered(lowered, model)
    assert "deform_compat" not in lowered.code
    assert "dcn" not in lowered.code.lower()


def test_an_early_name_lowers_once_the_tracer_is_told_of_it():
    model = build(models.EarlyName)
    graph = fx.Tracer(autowrap_functions=[models.EARLY_NAME]).trace(model)
    assert_lowered(lower(fx.GraphModule(model, graph), image(model)), model)


def test_a_direct_call_of_the_operator_lowers():
    input, weight, offset, *rest = arguments_of(random_conv(mask=False, stride=(2, 1)))
    traced = fx.symbolic_trace(lambda x, w, o: torch.ops.torchvision.deform_conv2d(x, w, o, *rest))
    lowered = lower(traced, (input, weight, offset))
    assert "torchvision" not in lowered.code
    assert_close(lowered(input, weight, offset), traced(input, weight, offset))


class Keeping(fx.Tracer):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def is_leaf_module(self, module, name):
        return isinstance(module, self.kind) or super().is_leaf_module(module, name)


def test_nested_graphs_and_repeated_layers_lower():
    torch.manual_seed(0)
    inner = [fx.symbolic_trace(models.Pointwise()) for _ in range(2)]
    model = nn.Sequential(*inner)
    model.channels = 3
    outer = fx.GraphModule(model, Keeping(fx.GraphModule).trace(model))
    assert_lowered(lower(outer, image(model)), model)
    assert [len(leaves(graph)) for graph in inner] == [1, 1]


def test_a_layer_hidden_in_a_leaf_is_an_error():
    model = nn.Sequential(build(models.Unmodulated))
    traced = fx.GraphModule(model, Keeping(models.Unmodulated).trace(model))
    with pytest.raises(ValueError, match="kept this Unmodulated whole"):
        lower(traced, image(model[0]))


def test_a_layer_with_hooks_is_an_error():
    model = build(models.Unmodulated)
    model.deform.register_forward_hook(lambda layer, inputs, output: -output)
    traced = fx.GraphModule(model, Keeping(torchvision.ops.DeformConv2d).trace(model))
    with pytest.raises(ValueError, match="code or hooks"):
        lower(traced, image(model))


def test_the_example_run_changes_neither_statistics_nor_inputs():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm2d(3)).train()
    example = torch.randn(2, 3, 4, 4)
    original = example.clone()
    lowered = lower(fx.symbolic_trace(model), example)
    assert torch.equal(example, original)
    for module in (model, lowered):
        assert not module.state_dict()["1.running_mean"].any()


def test_bad_arguments_are_named():
    model = build(models.Unmodulated)
    with pytest.raises(TypeError, match="GraphModule or an ExportedProgram, got Unmodulated"):
        lower(model, image(model))
    with pytest.raises(TypeError, match="example_inputs must be a tuple"):
        lower(fx.symbolic_trace(model))
    model.offset = nn.Conv2d(4, 18, 3)
    with pytest.raises(RuntimeError, match="offset has height and width"):
        lower(fx.symbolic_trace(model), image(model))


def test_the_example_converts_its_model_both_ways(capsys):
    pytest.importorskip("onnx", reason="onnx is not installed")
    pytest.importorskip("onnxruntime", "1.25", reason="needs onnxruntime 1.25 for DeformConv")
    runpy.run_path(str(ROOT / "examples" / "fx_to_onnx.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == ["traced", "lowered"]
    assert all(float(line.split()[-1]) < 1e-5 for line in lines)
