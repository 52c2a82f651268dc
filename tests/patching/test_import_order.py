"""What the patch cannot reach, because it came too late or torchvision never came."""

import pytest
import torch

import deform_compat
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import ran_on
from tests.support.processes import run_code
from tests.support.ways import attribute, early_name

INPUT, OFFSET, WEIGHT = random_conv().tensors[:3]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((INPUT, OFFSET, WEIGHT, None, 1, "same"), "too many values to unpack"),
        ((INPUT[0], OFFSET[0], WEIGHT, None, 1, 1), "not enough values to unpack"),
    ],
    ids=["named padding", "unbatched"],
)
def test_a_name_imported_earlier_keeps_torchvisions_own_refusal(arguments, error):
    deform_compat.patch()
    with pytest.raises(ValueError, match=error):
        early_name(*arguments)
    with ran_on("native"):
        assert attribute(*arguments).shape == arguments[0].shape


def test_fx_cannot_trace_a_name_imported_earlier():
    deform_compat.patch()
    with pytest.raises(torch.fx.proxy.TraceError, match="inputs to control flow"):
        torch.fx.symbolic_trace(lambda x, o, w, b, m: early_name(x, o, w, b, mask=m))
    graph = torch.fx.symbolic_trace(lambda x, o, w, b, m: attribute(x, o, w, b, mask=m)).graph
    assert deform_compat.deform_conv2d in [node.target for node in graph.nodes]


@pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")
def test_a_program_without_torchvision_gets_the_operator_from_patch_but_not_the_variable(tmp_path):
    has_jit = hasattr(torch.jit, "trace")
    if has_jit:
        deform_compat.patch()
        ones = [torch.ones(1, channels, 1, 1) for channels in (1, 2, 1)]
        torch.jit.trace(lambda *tensors: attribute(*tensors), ones).save(str(tmp_path / "layer.pt"))
    code = f"""
        import pytest, torch, deform_compat.auto
        with pytest.raises(AttributeError, match="object has no attribute 'deform_conv2d'"):
            torch.ops.torchvision.deform_conv2d
        if {has_jit}:
            with pytest.raises(RuntimeError, match="Unknown builtin op: torchvision::deform"):
                torch.jit.load("layer.pt")
        deform_compat.patch()
        x, offset = torch.ones(1, 1, 1, 1), torch.zeros(1, 2, 1, 1)
        options = 1, 1, 0, 0, 1, 1, 1, 1, True
        assert torch.ops.torchvision.deform_conv2d(x, x, offset, x, x[0, 0, 0], *options) == 2
        if {has_jit}:
            assert torch.jit.load("layer.pt")(x, offset, x) == 1
        assert deform_compat.stats() == {{"native": 1 + {has_jit}}}
    """
    run_code(code, cwd=tmp_path)
