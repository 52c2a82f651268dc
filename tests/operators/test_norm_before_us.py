"""For one image on a CPU, torch's norms misread some layouts of their output's gradient."""

import copy
import itertools
from importlib import import_module

import pytest
import torch
from torch import nn

import deform_compat
from deform_compat.checking.comparison import relative_error
from deform_compat.checking.reference import expected_output
from deform_compat.export import lower
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.calls import by_name, differentiable
from deform_compat.operators.conv import CONV, CONV1D, CONV3D
from tests.dispatch import entries
from tests.export.models import needs_jit
from tests.support.calls import as_leaves, run

PIXELS = 6 * 7  # Every call here has so many, in one image.
CALLS = {
    "attention": random_attention(batch=1, levels=[(6, 7)], queries=None, depth=8),
    "aggregate": random_aggregate(batch=1, size=(6, 7), channels=16),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def with_image(call, image):
    """The call with another tensor in place of the one that it samples."""
    return call._replace(**{image_name(call): image})


def image_name(call):
    return call.operator.names[0]


def make_gradient_safe(tensor):
    """The norms read a contiguous gradient rightly."""
    tensor.register_hook(lambda grad: grad.contiguous())


def assert_true_gradients(call, name, entry, make_norm=nn.BatchNorm2d, copies=False):
    """A norm's output becomes the named tensor, or is added to it if that holds coordinates.

    With ``copies``, a contiguous copy lies between the norm and the call.
    """
    given = getattr(call, name)
    channels = given.numel() // PIXELS
    norm = make_norm(channels, affine=True)
    maps = torch.randn(1, channels, 6, 7, generator=torch.Generator().manual_seed(0))

    def gradients(norm, maps, function, safe):
        normed = norm(maps.requires_grad_())
        if safe:
            make_gradient_safe(normed)
        pixels = normed.flatten(2).transpose(1, 2)
        if copies:
            pixels = pixels.contiguous()
        pixels = pixels.view(given.shape)
        tensor = pixels if name == image_name(call) else given + pixels / 99
        output = function(call._replace(**{name: tensor}))
        return torch.autograd.grad(output.square().sum(), (maps, norm.weight, norm.bias))

    expected = gradients(copy.deepcopy(norm), maps.clone(), expected_output, safe=True)
    for found, true in zip(gradients(norm, maps, entry, safe=False), expected):
        torch.testing.assert_close(found, true, rtol=0, atol=1e-3 * float(true.abs().max()))


@each_call
@pytest.mark.parametrize("make_norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
@pytest.mark.parametrize("entry", entries.ROUTED)
def test_by_every_entry(call, make_norm, entry):
    assert_true_gradients(call, image_name(call), entry, make_norm)


@each_call
@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_through_a_copy_and_for_every_tensor(call, backend):
    deform_compat.patch(backend=backend)
    for name in set(call.operator.names) - {"spatial_shapes"}:
        assert_true_gradients(call, name, run, copies=True)


@each_call
def test_under_torch_func(call):
    def gradient(function, safe):
        def loss(maps):
            normed = nn.functional.instance_norm(maps)
            if safe:
                make_gradient_safe(normed)
            image = normed.flatten(2).transpose(1, 2).view(call.input.shape)
            return function(with_image(call, image)).square().sum()

        return torch.func.grad(loss)(torch.linspace(0, 99, 16 * PIXELS).sin().view(1, 16, 6, 7))

    expected = gradient(expected_output, safe=True)
    torch.testing.assert_close(gradient(run, safe=False), expected, rtol=1e-3, atol=1e-3)


def saved_by_trace(model):
    """It is traced on another batch with no gradients, and run until TorchScript optimises it."""
    examples = tuple(doubled(tensor) for tensor in model.inputs)
    with torch.no_grad():
        traced = torch.jit.trace(model, examples, check_trace=False)
    for _ in range(3):
        traced(
            *[tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in model.inputs]
        )
    return traced


def doubled(tensor):
    """A batch of two in place of a batch of one. Other tensors stay as they are."""
    return torch.cat([tensor] * 2) if len(tensor) == 1 and tensor.dim() > 2 else tensor


def saved_by_export(model):
    return torch.export.export(model, model.inputs).module()


def lowered_program(model):
    return lower(torch.export.export(model, model.inputs)).module()


def lowered_graph(model):
    names = [f"tensor{index}" for index in range(len(model.inputs))]
    graph = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    proxies = [torch.fx.Proxy(graph.placeholder(name), tracer) for name in names]
    graph.output(model(*proxies).node)
    return lower(torch.fx.GraphModule(model, graph), model.inputs)


def inside_jvp(model):
    one = torch.tensor(1.0)

    def function(*tensors):
        output, _ = torch.func.jvp(lambda factor: model(*tensors) * factor, (one,), (one,))
        return output

    return function


def norm_before(tensor, pixel_axes, normalize):
    """Maps for a norm, and a function that normalises them into the shape of ``tensor``."""
    if pixel_axes:
        shape = (1, tensor.numel() // PIXELS, 6, 7)
    else:
        shape = (1, tensor.shape[1], 6, tensor.shape[2:].numel() // 6)
    maps = torch.randn(shape, generator=torch.Generator().manual_seed(0)).requires_grad_()

    def normed(safe):
        result = normalize(maps)
        if safe:
            make_gradient_safe(result)
        pixels = result.flatten(2).transpose(1, 2) if pixel_axes else result.flatten(2)
        return pixels.contiguous().view(tensor.shape)

    return maps, normed


NORMS = (
    lambda maps: nn.functional.batch_norm(maps, None, None, training=True),
    nn.functional.instance_norm,
)
DECOMPOSED_CALLS = {
    **CALLS,
    "conv1d": CONV1D.sample(batch=1, size=PIXELS, kernel=1, padding=0, in_channels=20),
    "conv": CONV.sample(batch=1, size=(6, 7), offset_groups=2),
    "conv3d": CONV3D.sample(batch=1, size=(2, 3, 7), kernel=1, padding=0),
}


@pytest.mark.parametrize("call", DECOMPOSED_CALLS.values(), ids=DECOMPOSED_CALLS)
@pytest.mark.parametrize(
    "save",
    [
        pytest.param(saved_by_trace, marks=needs_jit),
        pytest.param(saved_by_export, marks=entries.needs_whole_graphs),
        pytest.param(lowered_program, marks=[entries.needs_whole_graphs, pytest.mark.slow]),
        lowered_graph,
        inside_jvp,
    ],
)
def test_in_a_saved_graph_and_every_other_decomposition(call, save):
    deform_compat.patch()
    function = save(entries.Model(call))
    given = by_name(call)
    axes = dict(zip(call.operator.names, call.operator.pixel_axes))
    names = [name for name in differentiable(call) if name not in ("weight", "bias")]
    for name, normalize in itertools.product(names, NORMS):
        maps, normed = norm_before(given[name], axes[name], normalize)
        true_output = expected_output(call._replace(**{name: normed(safe=True)}))
        arguments = {**given, name: normed(safe=False)}
        output = function(*arguments.values())
        (true,) = torch.autograd.grad(true_output.square().sum(), maps)
        (found,) = torch.autograd.grad(output.square().sum(), maps)
        assert relative_error(found, true) < 1e-3, name


@pytest.mark.parametrize("normalize", NORMS, ids=["batch", "instance"])
def test_before_the_supplied_pooling(normalize):
    deform_compat.patch(extensions=True)
    pool = import_module("dcn_v2").DCNv2Pooling(1.0, 2, 16, no_trans=True)
    boxes = torch.tensor([[0, 0, 0, 5, 4.0], [0, 1, 1, 6, 5]])
    maps, normed = norm_before(torch.empty(1, 16, 6, 7), 0, normalize)
    (found,) = torch.autograd.grad(pool(normed(safe=False), boxes, None).square().sum(), maps)
    (true,) = torch.autograd.grad(pool(normed(safe=True), boxes, None).square().sum(), maps)
    assert relative_error(found, true) < 1e-5


def mmcvs_function():
    """Its backward has the extension write into buffers."""
    pytest.importorskip("mmcv", reason="mmcv-lite is not installed")
    return import_module("mmcv.ops.multi_scale_deform_attn").MultiScaleDeformableAttnFunction


def deformable_detrs_function():
    """Its backward has the extension return the gradients."""
    extension = import_module("MultiScaleDeformableAttention")

    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, shapes, starts, locations, weights, step):
            ctx.save_for_backward(value, shapes, starts, locations, weights)
            return extension.ms_deform_attn_forward(value, shapes, starts, locations, weights, step)

        @staticmethod
        def backward(ctx, grad):
            value, locations, weights = extension.ms_deform_attn_backward(
                *ctx.saved_tensors, grad, 1
            )
            return value, None, None, locations, weights, None

    return Attend


@pytest.mark.parametrize("make_function", [deformable_detrs_function, mmcvs_function])
def test_through_a_projects_own_function(make_function):
    deform_compat.patch(extensions=True)
    function = make_function()

    def entry(call):
        starts = torch.tensor([0])
        locations = call.locations.unsqueeze(3)
        weights = call.weights.unsqueeze(3)
        return function.apply(call.value, call.spatial_shapes, starts, locations, weights, 1)

    assert_true_gradients(CALLS["attention"], "value", entry, copies=True)


@each_call
def test_a_linear_layer_between_spares_the_copy(call):
    normed = nn.BatchNorm2d(16)(torch.randn(1, 16, 6, 7)).flatten(2).transpose(1, 2)
    image = nn.Linear(16, 16)(normed).view(call.input.shape)
    output = run(with_image(as_leaves(call), image))
    (gradient,) = torch.autograd.grad(output.sum(), image)
    assert gradient.is_contiguous()
