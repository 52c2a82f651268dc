"""An autograd function around a supplied ``forward`` is known by what that name leads to."""

import itertools
import os
import sys
from importlib import import_module
from types import ModuleType

import pytest
import torch
import torchvision

import deform_compat
from deform_compat.extensions.entry_points import maskrcnn_benchmark
from deform_compat.extensions.entry_points.exposing import expose_all
from deform_compat.extensions.refusals import refusing
from deform_compat.process.modules import SUPPLIED
from deform_compat.report import findings
from deform_compat.settings import state

pytestmark = pytest.mark.filterwarnings("error:deform_compat")

FUNCTION = """
import torch
from torch.autograd.function import once_differentiable
import their_kernels as ext
from their_kernels import forward as run, lacking

def helper(*arguments):
    return ext.backward(*arguments)

class Align(torch.autograd.Function):
    @staticmethod
    def forward(ctx, maps, rois):
        ctx.save_for_backward(maps, rois)
        {forward}
        return output * 2

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        maps, rois = ctx.saved_tensors
        assert (rois is not None and {guard})
        slope = {backward}(grad * 2, rois, 1.0, 2, 2, *maps.shape, 2)
        return slope + 0 * maps, None

align = Align.apply
"""
CALL = "output = ext.forward(maps, rois, 1.0, 2, 2, 2)"
FORWARDS = {
    "else": f"if maps.is_cuda: {CALL}\n        else: raise NotImplementedError",
    "assert": f"assert maps.is_cuda; {CALL}",
    "imported by name": f"assert maps.is_cuda; {CALL.replace('ext.forward', 'run')}",
    "no refusal": CALL,
}
MODULE_NUMBERS = itertools.count()
ROIS = torch.tensor([[0, 1.0, 1.5, 5, 6], [1, 0, 2, 7, 4]])


@pytest.fixture
def maps():
    return torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)


@pytest.fixture
def load(plant, monkeypatch):
    extension = ModuleType("their_kernels")
    extension.__file__ = os.path.join(SUPPLIED, "common.py")
    table = {
        "forward": maskrcnn_benchmark.roi_align_forward,
        "backward": maskrcnn_benchmark.roi_align_backward,
    }
    expose_all(vars(extension), table)
    extension.lacking = refusing("their_kernels", "lacking")
    extension.__getattr__ = lambda name: refusing("their_kernels", name)
    monkeypatch.setitem(sys.modules, "their_kernels", extension)
    monkeypatch.setattr(state, "findings", {})

    def load(forward=FORWARDS["else"], backward="ext.backward", guard="grad.is_cuda"):
        text = FUNCTION.format(forward=forward, backward=backward, guard=guard)
        # Classes from earlier tests may still be alive, and are reported under their module's name.
        return import_module(plant(f"net_{next(MODULE_NUMBERS)}.py", text))

    deform_compat.patch(extensions=True)
    return load


def with_gradient(output, maps):
    return output, torch.autograd.grad(output.sin().sum(), maps)


@pytest.mark.parametrize("form", FORWARDS)
@pytest.mark.parametrize("patch_first", [True, False])
def test_it_runs_off_cuda_with_its_edit_until_the_undo(load, maps, form, patch_first):
    deform_compat.patch(extensions=patch_first)
    net = load(FORWARDS[form])
    deform_compat.patch(extensions=True)
    expected = 2 * torchvision.ops.roi_align(maps, ROIS, 2, sampling_ratio=2)
    found = net.align(maps, ROIS)
    torch.testing.assert_close(with_gradient(found, maps), with_gradient(expected, maps))
    deform_compat.unpatch()
    with pytest.raises((AssertionError, NotImplementedError)):
        with_gradient(net.align(maps, ROIS), maps)


def test_so_it_does_in_a_module_that_is_looked_at_only_once_it_has_loaded(load, maps):
    net = load(f"{FORWARDS['else']}  # A deform_conv is mentioned.")
    expected = 2 * torchvision.ops.roi_align(maps, ROIS, 2, sampling_ratio=2)
    torch.testing.assert_close(net.align(maps, ROIS), expected)


@pytest.mark.parametrize("name", ["ext.lacking", "lacking", "ext.made_when_asked"])
def test_a_refusal_that_also_protects_what_we_lack_stays(load, maps, name):
    net = load(f"assert maps.is_cuda, 'theirs'; {CALL}; {name}(output)")
    with pytest.raises(AssertionError, match="theirs"):
        net.align(maps, ROIS)
    said = f"{net.__name__}.Align: left: it calls `{name}`, which we lack"
    assert said in findings.lines(state.settings)


def test_a_function_around_only_what_we_lack_is_not_touched(load, maps):
    net = load("assert maps.is_cuda, 'theirs'; output = ext.lacking(maps)")
    with pytest.raises(AssertionError, match="theirs"):
        net.align(maps, ROIS)
    assert f"{net.__name__}.Align" not in state.findings


def test_the_same_names_on_a_module_of_their_own_keep_the_refusal(load, maps):
    del sys.modules["their_kernels"].__file__
    sys.modules["their_kernels"].forward = lambda *arguments: pytest.fail("it got a CPU tensor")
    with pytest.raises(NotImplementedError):
        load().align(maps, ROIS)


@pytest.mark.parametrize(
    "edits", [{}, {"backward": "helper", "guard": "True"}], ids=["own", "helper"]
)
def test_a_second_derivative_is_an_error(load, maps, edits):
    """The backward's own step has a graph, which must not pass for the whole derivative."""
    scale = torch.ones((), requires_grad=True)
    output = load(**edits).align(maps, ROIS) * scale
    (expected,) = torch.autograd.grad(output.sum(), maps, retain_graph=True)
    (slope,) = torch.autograd.grad(output.sum(), maps, create_graph=True)
    torch.testing.assert_close(slope, expected)
    for wanted in (maps, scale):
        with pytest.raises(RuntimeError, match="only first derivatives"):
            torch.autograd.grad(slope.square().sum(), wanted, retain_graph=True)
