import pytest
import torch

import deform_compat
from deform_compat.export import lower
from tests.export import models
from tests.export.models import assert_same_function, build, image
from tests.support.processes import run_code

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
def test_the_aggregation_is_exported_as_plain_operators(strict):
    model = build(models.Aggregating)
    program = export(model, strict)
    assert namespaces(program) == {"aten"}
    assert lower(program) is program
    assert_same_function(program.module(), model)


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
