"""D3D and Sparse4D's extension, each under a caller laid out like its project's."""

import warnings

import pytest
import torch
from torch.nn import functional

import deform_compat
from deform_compat.operators.conv import CONV3D
from deform_compat.operators.draw import random_grad
from tests.extensions.helpers import needs_jit, wrapped
from tests.support.calls import as_leaves, assert_close_to, ran_on
from tests.support.memory import peak_bytes

CALLER = """
import torch
import D3D

class Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, offset, weight, bias, stride, padding, dilation, group,
                deformable_groups, im2col_step):
        GUARD
        window = [n for one in (stride, padding, dilation) for n in torch.tensor(one).expand(3)]
        ctx.sizes = (*weight.shape[2:], *map(int, window), group, deformable_groups, im2col_step)
        ctx.save_for_backward(input, weight, bias, offset)
        return D3D.deform_conv_forward(input, weight, bias, offset, *ctx.sizes)

    @staticmethod
    def backward(ctx, grad):
        return *D3D.deform_conv_backward(*ctx.saved_tensors, grad, *ctx.sizes), *[None] * 6
"""


@pytest.mark.parametrize("guard", ["pass", "if not input.is_cuda: raise NotImplementedError"])
def test_d3d(plant, supplied, guard):
    module = supplied(plant("video/functions.py", CALLER.replace("GUARD", guard)))
    window = {"stride": (1, 2, 1), "padding": (1, 0, 2), "dilation": (2, 1, 1)}
    options = {"kernel": (2, 3, 1), "groups": 2, "offset_groups": 4, "mask": False, "whole": True}
    call = as_leaves(CONV3D.sample(**options, **window))._replace(zero_edge=True)
    with ran_on("cpu"):
        output = module.Convolve.apply(*call.tensors[:4], *window.values(), 2, 4, 64)
    grad = random_grad(call)
    assert_close_to(call, output, grad, torch.autograd.grad(output, call.tensors[:4], grad))


def test_d3d_checks_the_kernels_size(supplied):
    input, offset, weight, bias, _ = CONV3D.sample().tensors
    with pytest.raises(RuntimeError, match=r"given as \(3, 3, 1\)"):
        supplied("D3D").deform_conv_forward(input, weight, bias, offset, 3, 3, *[1] * 13)


@pytest.fixture
def ext(plant, supplied):
    caller = plant("drive/ops/aggregation.py", "from . import deformable_aggregation_ext as ext")
    return supplied(caller).ext


def views(anchors=5, channels=8):
    """Two cameras of different sizes, with two levels each. Some points are on an edge."""
    shapes = torch.tensor([[[4, 6], [2, 3]], [[5, 4], [3, 2]]], dtype=torch.int32)
    pixels = shapes.prod(2).flatten()
    locations = torch.rand(2, anchors, 3, 2, 2) * 1.4 - 0.2
    locations[0, 0, :, 0, 0] = torch.tensor([0.0, 1.0, 0.001])
    starts = (pixels.cumsum(0) - pixels).view(2, 2).int()
    features = torch.randn(2, int(pixels.sum()), channels)
    return [features, shapes, starts, locations, torch.randn(2, anchors, 3, 2, 2, 4)]


def by_grid_sample(features, shapes, starts, locations, weights):
    total = 0
    for camera, level in torch.ones(2, 2).nonzero().tolist():
        (height, width), start = shapes[camera, level].tolist(), int(starts[camera, level])
        image = features[:, start : start + height * width].mT.unflatten(2, (height, width))
        at = locations[:, :, :, camera]
        samples = functional.grid_sample(image, 2 * at - 1, align_corners=False)
        scale = weights[:, :, :, camera, level] * ((at > 0) & (at < 1)).all(3, keepdim=True)
        total += torch.einsum("ngdap,napg->nagd", samples.unflatten(1, (4, -1)), scale).flatten(2)
    return total


def test_sparse4d_counts_only_points_inside_the_image(ext):
    given = views()
    leaves = [tensor.requires_grad_() for tensor in given if tensor.is_floating_point()]
    expected = by_grid_sample(*given)
    grad, buffers = torch.randn_like(expected), list(map(torch.zeros_like, leaves))
    with torch.no_grad(), ran_on("cpu"):
        torch.testing.assert_close(ext.deformable_aggregation_forward(*given), expected)
        ext.deformable_aggregation_backward(*given, grad, *buffers)
    torch.testing.assert_close(buffers, list(torch.autograd.grad(expected, leaves, grad)))


def test_sparse4d_skips_a_nan_weight_outside_but_not_a_nan_location(ext):
    *_, locations, weights = given = views()
    weights[0, 0, 0, 0], locations[1, 2, 0, 0] = torch.nan, torch.nan
    spoilt = ext.deformable_aggregation_forward(*given).isnan().any(2)
    assert spoilt.nonzero().tolist() == [[1, 2]]


def v2_views(points=5, channels=8):
    """The layout of Sparse4D v2 and GaussianFormer: three cameras that share two levels."""
    shapes = torch.tensor([[4, 6], [2, 3]], dtype=torch.int32)
    starts = torch.tensor([0, 24], dtype=torch.int32)
    locations = torch.rand(2, points, 3, 2) * 1.4 - 0.2
    locations[0, :3, 0, 0] = torch.tensor([0.0, 1.0, 0.001])
    features = torch.randn(2, 3, 30, channels)
    return [features, shapes, starts, locations, torch.randn(2, points, 3, 2, 4)]


def v2_by_grid_sample(features, shapes, starts, locations, weights):
    inside = ((locations > 0) & (locations < 1)).all(3, keepdim=True)
    grid = (2 * locations - 1).transpose(1, 2).flatten(0, 1).unsqueeze(2)
    total = 0
    for level, ((height, width), start) in enumerate(zip(shapes.tolist(), starts.tolist())):
        pixels = features[:, :, start : start + height * width].flatten(0, 1)
        images = pixels.mT.unflatten(2, (height, width))
        samples = functional.grid_sample(images, grid, align_corners=False)
        samples = samples.view(2, 3, 4, -1, locations.shape[1])
        total += torch.einsum("ncgdp,npcg->npgd", samples, weights[:, :, :, level] * inside)
    return total.flatten(2)


each_layout = pytest.mark.parametrize(
    ("make", "formula"), [(views, by_grid_sample), (v2_views, v2_by_grid_sample)], ids=["v3", "v2"]
)


def floats(given):
    return [tensor for tensor in given if tensor.is_floating_point()]


def as_its_project_calls(ext):
    def backward(grad, *given):
        features, locations, weights = (torch.zeros_like(given[index]) for index in (0, 3, 4))
        ext.deformable_aggregation_backward(*given, grad.contiguous(), features, locations, weights)
        return features, None, None, locations, weights

    return wrapped(ext.deformable_aggregation_forward, backward).apply


def assert_trains_like(function, formula, given):
    leaves = [tensor.requires_grad_() for tensor in floats(given)]
    found, expected = function(*given), formula(*given)
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(*[torch.autograd.grad(y, leaves, grad) for y in (found, expected)])


def test_sparse4d_v2_and_gaussianformer_get_a_result_for_each_point(ext):
    with ran_on("cpu"):
        assert_trains_like(as_its_project_calls(ext), v2_by_grid_sample, v2_views())


@each_layout
def test_sparse4d_adds_to_its_buffers_whatever_their_strides(ext, make, formula):
    given = make()
    leaves = [tensor.requires_grad_() for tensor in floats(given)]
    output = formula(*given)
    grad = torch.randn_like(output)
    expected = [gradient + 1 for gradient in torch.autograd.grad(output, leaves, grad)]
    buffers = [torch.ones(leaf.transpose(1, 2).shape).transpose(1, 2) for leaf in leaves]
    with torch.no_grad():
        ext.deformable_aggregation_backward(*given, grad, *buffers)
    torch.testing.assert_close(buffers, expected)


def test_sparse4d_v2_skips_a_nan_location_and_its_weights(ext):
    *_, locations, weights = given = v2_views()
    locations[1, 2, 0] = torch.tensor([2.0, 0.5])
    expected = v2_by_grid_sample(*given)
    locations[1, 2, 0, 0], weights[1, 2, 0] = torch.nan, torch.nan
    torch.testing.assert_close(ext.deformable_aggregation_forward(*given), expected)

    buffers = [torch.zeros_like(tensor) for tensor in floats(given)]
    ext.deformable_aggregation_backward(*given, torch.ones_like(expected), *buffers)
    assert all(buffer.isfinite().all() for buffer in buffers)
    assert not buffers[1][1, 2, 0].any()
    assert not buffers[2][1, 2, 0].any()


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its Dynamo breaks at a named tuple")
@each_layout
def test_sparse4d_compiles_to_one_graph(ext, make, formula):
    compiled = torch.compile(as_its_project_calls(ext), backend="aot_eager", fullgraph=True)
    assert_trains_like(compiled, formula, make())


@needs_jit
@each_layout
def test_a_trace_of_sparse4d_takes_more_points(ext, make, formula):
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torch.jit.trace(lambda *given: ext.deformable_aggregation_forward(*given), make())
    given = make(7)
    torch.testing.assert_close(traced(*given), formula(*given))


@each_layout
@pytest.mark.parametrize("is_right", [True, False])
def test_a_real_build_of_sparse4d_is_tried(plant, supplied, make, formula, is_right):
    source = "def deformable_aggregation_forward(*given): return kernel(*given)"
    build = supplied(plant("deformable_aggregation_ext.py", source))
    build.kernel = lambda *given: formula(*given) * is_right
    given = make()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(build.deformable_aggregation_forward(*given), formula(*given))
    assert any("all zeros" in str(warning.message) for warning in caught) is not is_right
    assert (deform_compat.stats() == {}) is is_right


@pytest.mark.parametrize("index", range(5))
def test_sparse4d_refuses_a_mixture_of_the_layouts(ext, index):
    given = views()
    given[index] = v2_views()[index]
    with pytest.raises(RuntimeError, match=r"no layout that we know. Sparse4D v3 .* Sparse4D v2"):
        ext.deformable_aggregation_forward(*given)


@pytest.mark.parametrize("index", range(5))
def test_sparse4d_refuses_shapes_that_do_not_fit(ext, index):
    given = views()
    given[index] = given[index][:, 1:]
    with pytest.raises(RuntimeError, match=r"pixels|do not fit|level_start_index"):
        ext.deformable_aggregation_forward(*given)


@pytest.mark.parametrize("index", range(5))
def test_sparse4d_v2_refuses_any_axis_that_is_one_short(ext, index):
    for axis, length in enumerate(v2_views()[index].shape):
        given = v2_views()
        given[index] = given[index].narrow(axis, 0, length - 1)
        with pytest.raises(RuntimeError, match=r"do not fit|90 pixels, but value has 87"):
            ext.deformable_aggregation_forward(*given)


@pytest.mark.parametrize("make", [views, v2_views], ids=["v3", "v2"])
def test_sparse4d_copies_no_features(ext, make):
    given = make(200, channels=1024)
    output = ext.deformable_aggregation_forward(*given)
    assert peak_bytes(lambda: ext.deformable_aggregation_forward(*given)) < 1.3 * output.nbytes
