"""A layer that falls back on its PyTorch form, as Mask2Former's does, keeps an edit to it."""

from importlib import import_module

import pytest
import torch

import deform_compat
from deform_compat.report import findings
from deform_compat.settings import state
from tests.extensions.test_real_builds import ATTENTION_BUILD
from tests.rebinding.editable import attention_copy
from tests.rebinding.helpers import CALL, left_alone, usual
from tests.support.calls import assert_same_bits, ran_on

pytestmark = pytest.mark.filterwarnings("error:deform_compat")

LAYERS = """
try:
    import MultiScaleDeformableAttention as MSDA
except ImportError:
    MSDA = None

class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, shapes, starts, locations, weights, step):
        return MSDA.ms_deform_attn_forward(value, shapes, starts, locations, weights, step)

    @staticmethod
    def backward(ctx, grad): ...

STARTS = torch.tensor([0, 63, 83])

def by_trying(value, shapes, *samples):
    try:
        return Attention.apply(value, shapes, STARTS, *samples, 64)
    except Exception:
        return ms_deform_attn_core_pytorch(value, shapes, *samples)

def by_a_flag(value, shapes, *samples):
    if MSDA is None:
        return ms_deform_attn_core_pytorch(value, shapes, *samples)
    return Attention.apply(value, shapes, STARTS, *samples, 64)
"""
REFUSING = "def ms_deform_attn_forward(*given): raise RuntimeError('Not implemented on the CPU')"
EDIT = {"sampling": "padding_mode='border', align_corners=False"}
ARGUMENTS = (CALL.value, CALL.spatial_shapes, *usual()[2:])


@pytest.fixture(params=["unbuilt", "a build that refuses the CPU"])
def load(request, plant, monkeypatch):
    def load(**edit):
        return import_module(plant(f"net_{id(request):x}.py", attention_copy(**edit) + LAYERS))

    if request.param != "unbuilt":
        plant("MultiScaleDeformableAttention.py", REFUSING)
    monkeypatch.setattr(state, "findings", {})
    return load


@pytest.mark.parametrize("fast", [False, True])
def test_an_edited_fallback_runs(load, fast):
    deform_compat.patch(extensions=True, fast=fast)
    module = load(**EDIT)
    assert_same_bits(module.by_trying(*ARGUMENTS), module.attend(*ARGUMENTS))
    said = "it runs in place of our extension, since it gives grid_sample other options"
    assert said in str(findings.lines(state.settings))


def test_also_when_it_is_compiled(load):
    deform_compat.patch(extensions=True)
    module = load(**EDIT)
    torch._dynamo.reset()
    found = torch.compile(module.by_trying, backend="eager")(*ARGUMENTS)
    assert_same_bits(found, module.attend(*ARGUMENTS))


def test_a_build_that_runs_keeps_the_call_whatever_the_fallback_is(plant):
    plant("MultiScaleDeformableAttention.py", ATTENTION_BUILD)
    deform_compat.patch(extensions=True)
    module = import_module(plant("net.py", attention_copy(**EDIT) + LAYERS))
    with left_alone():
        found = module.by_trying(*ARGUMENTS)
    torch.testing.assert_close(found, deform_compat.deform_attention(*ARGUMENTS))


def test_an_unedited_one_gives_way_to_our_extension(load):
    deform_compat.patch(extensions=True)
    module = load()
    with ran_on("cpu"):
        torch.testing.assert_close(module.by_trying(*ARGUMENTS), module.attend(*ARGUMENTS))


def test_compiling_it_is_no_error_on_any_release(load):
    deform_compat.patch(extensions=True)
    module = load()
    torch._dynamo.reset()
    compiled = torch.compile(lambda *given: module.by_a_flag(*given), backend="eager")
    torch.testing.assert_close(compiled(*ARGUMENTS), module.attend(*ARGUMENTS))


def test_a_layer_that_chooses_by_a_flag_gets_one_warning(load):
    deform_compat.patch(extensions=True)
    module = load(**EDIT)
    with pytest.warns(RuntimeWarning, match="calls our extension and not this"), ran_on("cpu"):
        module.by_a_flag(*ARGUMENTS)
    module.by_a_flag(*ARGUMENTS)
