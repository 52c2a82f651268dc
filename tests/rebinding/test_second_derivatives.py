"""A gradient penalty through someone's autograd function is right, or it is an error."""

from importlib import import_module

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import deform_compat
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.calls import differentiable
from deform_compat.operators.conv.samples import random_conv
from tests.extensions.helpers import geometry, packed, with_zero_edge
from tests.extensions.test_real_builds import ATTENTION_BUILD
from tests.rebinding.editable import UNGUARDED, autograd_function
from tests.support.calls import as_leaves

MODULATED = random_conv(offset_groups=1, dtype=torch.float64)
PLAIN = MODULATED._replace(mask=None, bias=None)
ATTENTION = random_attention(dtype=torch.float64)
AGGREGATE = random_aggregate(dtype=torch.float64)
STARTS = torch.tensor([0, 63, 83])

FUNCTION = """
import torch, {module} as ext

class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scalars, *tensors):
        ctx.scalars = scalars
        ctx.save_for_backward(*tensors)
        return ext.{name}_forward(*tensors, *scalars[0], *scalars[1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        before, after = ctx.scalars
        found = list(ext.{name}_backward(*ctx.saved_tensors, *before, grad, *after))
        return None, *[found.pop(0) if t.is_floating_point() else None for t in ctx.saved_tensors]
"""


def penalised(function, call, last=torch.sum):
    """The gradients of a loss with a penalty on all the slopes."""
    call = as_leaves(with_zero_edge(call))
    leaves = [getattr(call, name) for name in differentiable(call)]
    output = function(call)
    slopes = torch.autograd.grad(last(output), leaves, create_graph=True)
    return torch.autograd.grad(output.mean() + sum(one.square().sum() for one in slopes), leaves)


def assert_has_the_references(function, call, last=torch.sum):
    expected = penalised(call.operator.reference, call, last)
    torch.testing.assert_close(penalised(function, call, last), expected)


def attention_tensors(call):
    by_level = [tensor.unflatten(3, (3, 4)) for tensor in (call.locations, call.weights)]
    return call.value, call.spatial_shapes, STARTS, *by_level


@pytest.mark.parametrize("last", [torch.sum, torch.linalg.vector_norm])
@pytest.mark.parametrize("name", ["plain", "modulated", "without a bias", "attention"])
def test_through_mmcvs_functions(ops, name, last):
    attend = ops.multi_scale_deform_attn.MultiScaleDeformableAttnFunction.apply

    def modulated(call):
        return ops.modulated_deform_conv2d(*call[:2], call.mask, call.weight, call.bias, 1, 1)

    function, call = {
        "plain": (lambda call: ops.deform_conv2d(*call[:3], 1, 1), PLAIN),
        "modulated": (modulated, MODULATED),
        "without a bias": (modulated, MODULATED._replace(bias=None)),
        "attention": (lambda call: attend(*attention_tensors(call), 64), ATTENTION),
    }[name]
    assert_has_the_references(function, call, last)


@pytest.fixture
def load(plant, supplied):
    return lambda text: supplied(plant("net.py", text))


@pytest.mark.parametrize("imports", ["import deform_conv_cuda", ""], ids=["supplied", "missing"])
@pytest.mark.parametrize("mark", ["@once_differentiable", ""])
def test_through_a_projects_convolution(load, imports, mark):
    convolve = load(autograd_function(imports=imports, backward_decorator=mark)).convolve
    assert_has_the_references(lambda call: convolve(*call[:3]), PLAIN)


_SUBCLASS = """
class Guarded(Convolution):
    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return Convolution.backward(ctx, grad.nan_to_num())

convolve = Guarded.apply
"""
_TIMED = "def timed(function): return lambda *given: function(*given)"


@pytest.mark.parametrize(
    "text",
    [
        autograd_function(**UNGUARDED, top="def ext(): return deform_conv_cuda", ext="ext()."),
        autograd_function() + _SUBCLASS,
    ],
    ids=["a lazy loader", "a subclass"],
)
def test_through_one_that_shows_itself_only_when_it_calls_us(load, text):
    convolve = load(text).convolve
    for _ in range(2):
        assert_has_the_references(lambda call: convolve(*call[:3]), PLAIN)


def test_inside_a_checkpoint(load):
    convolve = load(autograd_function()).convolve
    assert_has_the_references(lambda c: checkpoint(convolve, *c[:3], use_reentrant=False), PLAIN)


@pytest.mark.parametrize("has_a_real_build", [False, True])
def test_through_a_projects_attention(load, plant, has_a_real_build):
    plant("MultiScaleDeformableAttention.py" if has_a_real_build else "other.py", ATTENTION_BUILD)
    text = FUNCTION.format(module="MultiScaleDeformableAttention", name="ms_deform_attn")
    apply = load(text).Function.apply
    assert_has_the_references(lambda c: apply(((), (64,)), *attention_tensors(c)), ATTENTION)


def test_through_a_projects_dcnv3(load):
    apply = load(FUNCTION.format(module="DCNv3", name="dcnv3")).Function.apply
    assert_has_the_references(lambda c: apply((geometry(c), (64,)), *c.tensors), AGGREGATE)


def test_through_a_projects_dcnv4(load):
    apply = load(FUNCTION.format(module="DCNv4.ext", name="dcnv4")).Function.apply
    scalars = (*geometry(AGGREGATE), 64), (False, 8, 512, False)
    assert_has_the_references(lambda call: apply(scalars, call.input, packed(call)), AGGREGATE)


def test_a_gradient_that_it_scales_is_scaled_in_the_penalty_too(load):
    convolve = load(autograd_function(backward="grad_input = grad_input * 3")).convolve

    def penalty_gradient(function):
        call = as_leaves(with_zero_edge(PLAIN))
        (slope,) = torch.autograd.grad(function(call).sum(), call.input, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), call.weight)[0]

    found = penalty_gradient(lambda call: convolve(*call[:3]))
    torch.testing.assert_close(found, 9 * penalty_gradient(PLAIN.operator.reference))


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"forward": "offset = offset.clamp(-1, 1)"}, "keeps a tensor that it computed"),
        ({"forward": "ctx.scales = [weight.norm()]"}, "keeps a tensor that it computed"),
        ({"backward": "grad_input = grad_input * weight.detach().norm()"}, "uses `detach`"),
        ({"backward_decorator": "@torch.no_grad()"}, "records no graph"),
        ({"backward": "grad_input = grad_input / float(grad_input.norm())"}, "uses `float`"),
        (
            {"top": "import types", "forward": "ctx.kept = types.SimpleNamespace(x=-offset)"},
            "keeps a",
        ),
        (
            {**UNGUARDED, "top": _TIMED, "backward_decorator": "@timed\n    @once_differentiable"},
            "records no graph",
        ),
    ],
    ids=["saved", "attribute", "detached", "no_grad", "float", "record", "hidden mark"],
)
@pytest.mark.parametrize("name", ["input", "offset", "weight"])
def test_where_it_would_be_wrong_it_is_an_error(load, edit, reason, name):
    call = as_leaves(PLAIN)
    output = load(autograd_function(**edit)).convolve(*call[:3])
    (expected,) = torch.autograd.grad(output.sum(), call.input, retain_graph=True)
    (slope,) = torch.autograd.grad(output.sum(), call.input, create_graph=True)
    torch.testing.assert_close(slope, expected)  # the first derivative is no error
    with pytest.raises(RuntimeError, match=f"net.Convolution cannot be differentiated .*{reason}"):
        torch.autograd.grad(output.mean() + slope.square().sum(), getattr(call, name))


@pytest.mark.parametrize("name", ["DeformRoIPool", "RoIAlign"])
def test_through_mmcvs_pooling_it_is_an_error(ops, name):
    scale, rois = torch.ones((), requires_grad=True), torch.tensor([[0, 1.0, 1, 5, 6]])
    maps = torch.randn(1, 2, 8, 8, requires_grad=True)
    output = getattr(ops, name)(2)(maps * scale, rois)
    (slope,) = torch.autograd.grad(output.sum(), maps, create_graph=True)
    with pytest.raises(RuntimeError, match="only first derivatives"):
        slope.square().sum().backward()


def test_a_function_on_a_build_that_we_do_not_know_is_left_as_it_is(plant):
    plant("their_c.py", ATTENTION_BUILD)
    module = import_module(
        plant("net.py", FUNCTION.format(module="their_c", name="ms_deform_attn"))
    )
    before = dict(vars(module.Function))
    deform_compat.patch(extensions=True)
    assert dict(vars(module.Function)) == before
