import pytest
import torch

import deform_compat
from deform_compat.export import lower
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.conv import CONV, CONV1D, CONV3D
from tests.dispatch.entries import Model
from tests.export import models
from tests.export.models import assert_same_function, build, image
from tests.support.processes import run_code, slow

pytestmark = pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.export was a prototype")


def export(model, strict=False, dynamic=True):
    # Named dimensions, since torch.export refuses them if the graph assumes anything of a size.
    dim = torch.export.Dim
    sizes = {0: dim("n"), 2: dim("h", min=6, max=999), 3: dim("w", min=6, max=999)}
    shapes = (sizes,) if dynamic else None
    return torch.export.export(model, (image(model),), dynamic_shapes=shapes, strict=strict)


def namespaces(program):
    return {getattr(node.target, "namespace", "aten") for node in program.graph.nodes}


def test_lowering_takes_torchvisions_operator_out():
    deform_compat.patch()
    model = build(models.Modulated)
    program = export(model)
    lowered = lower(program)
    assert (namespaces(program), namespaces(lowered)) == ({"aten", "torchvision"}, {"aten"})
    assert_same_function(lowered.module(), model)


def test_lowering_needs_no_patch():
    model = build(models.EarlyName)
    lowered = lower(export(model, dynamic=False))
    assert namespaces(lowered) == {"aten"}
    assert_same_function(lowered.module(), model, [models.TRACED])


@pytest.mark.parametrize("strict", [False, True])
def test_the_aggregation_is_exported_as_standard_operators(strict):
    model = build(models.Aggregating)
    program = export(model, strict)
    assert namespaces(program) == {"aten"}
    assert_same_function(program.module(), model)


# coremltools 9.0 has no rule for these. test_runtimes.py has it convert.
UNKNOWN_TO_CORE_ML = {"__or__", "bitwise_or", "alias"}


@pytest.mark.parametrize("kind", [models.Usual, models.UsualAggregation, models.Attending])
def test_a_lowered_program_suits_core_ml(kind):
    deform_compat.patch()
    lowered = lower(export(build(kind), dynamic=False))
    assert lowered.dialect == "ATEN"
    names = {
        str(node.target).split(".")[1] for node in lowered.graph.nodes if "." in str(node.target)
    }
    assert "embedding" in names
    assert not names & UNKNOWN_TO_CORE_ML
    assert max(getattr(node.meta.get("val"), "ndim", 0) for node in lowered.graph.nodes) == 5


def test_saved_programs_load_without_this_package_or_torchvision(tmp_path):
    deform_compat.patch(extensions=True)
    model = build(models.Supplied)
    torch.export.save(lower(export(model, dynamic=False)), tmp_path / "model.pt2")
    torch.save((image(model), model(image(model)).detach()), tmp_path / "expected.pt")
    code = """
        import sys, torch
        x, expected = torch.load("expected.pt")
        torch.testing.assert_close(torch.export.load("model.pt2").module()(x), expected)
        print({"deform_compat", "torchvision"} & set(sys.modules))
    """
    assert run_code(code, cwd=tmp_path).stdout.strip() == "set()"


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch.export is too young")
@pytest.mark.parametrize(
    ("operator", "example", "sizes"),
    [
        (AGGREGATE, (7, 9), [(8, 2), (2, 8), (1, 1)]),
        slow(CONV, (7, 9), [(8, 2), (2, 8), (1, 1)]),
        slow(CONV1D, 9, [2]),
        slow(CONV3D, (5, 7, 9), [(4, 6, 2), (2, 4, 6), (1, 1, 1)]),
    ],
    ids=["aggregate", "conv", "conv1d", "conv3d"],
)
def test_dynamic_sizes_take_an_output_one_pixel_wide(operator, example, sizes):
    model = Model(operator.sample(size=example, stride=2))
    free = [
        {axis % tensor.dim(): torch.export.Dim.DYNAMIC for axis in operator.free_axes.get(name, ())}
        for name, tensor in zip(operator.names, model.inputs)
    ]

    class OfOneList(torch.nn.Module):  # torch 2.9 cannot write a guard on ``*tensors``.
        def forward(self, tensors):
            return model(*tensors)

    program = torch.export.export(OfOneList(), (list(model.inputs),), dynamic_shapes=(free,))
    for graph in (program.module(), lower(program).module()):
        for size in sizes:
            tensors = operator.sample(size=size, stride=2, batch=1).tensors
            torch.testing.assert_close(graph(list(tensors)), model(*tensors))
