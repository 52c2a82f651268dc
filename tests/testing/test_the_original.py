"""``verify`` and ``assert_model_matches`` run the function that we took over."""

from importlib import import_module

import pytest
import torch
from torch import nn

import deform_compat
from deform_compat.operators.attention.samples import random_attention
from deform_compat.rebinding.arguments import PIXELS_FIRST, Form
from deform_compat.rebinding.proof import verdict
from deform_compat.testing import assert_model_matches
from tests.extensions.conftest import plant as plant
from tests.extensions.trees import COPIES, plant_attention
from tests.rebinding.editable import attention_copy
from tests.rebinding.helpers import CALL, FORMS, usual
from tests.support.calls import as_leaves, ran_on
from tests.support.networks import ConvBlock

LARGE = random_attention(queries=700, heads=4, depth=8)  # of which the reference sees only a part
SLIPS = {
    "output": ({"after": "out = out * 2"}, CALL),
    "grad_locations": ({"inside": "grid = grid * 0.5 + grid.detach() * 0.5"}, CALL),
    "output of one query": ({"after": "out[0, 100] = 0"}, LARGE),
}


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


@pytest.fixture
def _gullible(monkeypatch):
    """A proof that lets every edit slip through."""
    form = Form("value_spatial_shapes", PIXELS_FIRST, (4, 4, 4))
    monkeypatch.setattr(verdict, "prove", lambda *given: verdict.Verdict(form, "", (), ()))


@pytest.mark.usefixtures("_gullible")
@pytest.mark.parametrize("slip", SLIPS)
@pytest.mark.parametrize("check", ["verify", "assert_model_matches"])
def test_an_edit_that_slipped_through_is_caught(plant, check, slip):
    edit, call = SLIPS[slip]
    deform_compat.patch(fast=True, verify=check == "verify")
    model = Layer(Layer(import_module(plant("net.py", attention_copy(**edit))).attend))
    run = model if check == "verify" else lambda *given: assert_model_matches(model, *given)
    prefix = "verify=True" if check == "verify" else "function is the first layer that differs"
    message = f"(?s)^{prefix}: our replacement for net.ms_deform.*\n  {slip.split()[0]} is off by"
    with pytest.raises(AssertionError, match=message):
        run(*usual(as_leaves(call)))


def grid_samples_in(function):
    with torch.profiler.profile() as profile:
        function()
    return sum(event.name == "aten::grid_sampler_2d" for event in profile.events())


@pytest.mark.parametrize("kind", ["usual", "rfdetr", "by_level"])
@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.bfloat16}, {"whole": True, "queries": None}, {"dtype": torch.float64}],
    ids=["bfloat16", "whole pixels", "float64"],
)
def test_verify_runs_a_right_original_once_and_leaves_no_trace(plant, kind, options):
    deform_compat.patch(fast=True, verify=True)
    function = getattr(import_module(plant_attention(plant, COPIES[kind])), COPIES[kind].function)
    call = as_leaves(random_attention(**options))
    with ran_on("cpu", 2):
        counts = [grid_samples_in(lambda: function(*FORMS[kind][0](call))) for _ in range(2)]
    assert counts == [3, 0]
    assert [tensor.grad for tensor in call.tensors] == [None] * 4


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_model_is_compared_with_itself_on_its_own_function(plant, mode):
    deform_compat.patch(fast=True)
    model = Layer(import_module(plant("net.py", attention_copy())).attend)
    with mode():
        count = grid_samples_in(lambda: assert_model_matches(model, *usual(as_leaves(CALL))))
    assert (count, deform_compat.stats()) == (6, {"cpu": 1})  # for the one call, and the whole run


def test_and_on_the_reference_where_its_own_cannot_run(plant):
    """``grid_sample`` refuses a value and locations of different dtypes."""
    deform_compat.patch(fast=True)
    model = Layer(import_module(plant("net.py", attention_copy())).attend)
    assert_model_matches(model, *usual(as_leaves(CALL._replace(value=CALL.value.bfloat16()))))
    assert deform_compat.stats() == {"cpu": 1, "reference": 1}


@pytest.mark.parametrize(
    ("dtype", "other"), [(torch.float32, "native"), (torch.bfloat16, "reference")]
)
def test_a_convolution_is_compared_with_torchvisions_kernel_where_that_runs(dtype, other):
    deform_compat.patch(fast=True)
    assert_model_matches(ConvBlock(4).to(dtype), torch.randn(1, 4, 5, 6, dtype=dtype))
    assert deform_compat.stats() == {"cpu": 1, other: 1}
