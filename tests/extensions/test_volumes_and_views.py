"""D3D and Sparse4D's extension, each under a caller laid out like its project's."""

import pytest
import torch
from torch.nn import functional

from deform_compat.operators.conv import CONV3D
from deform_compat.operators.draw import random_grad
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


@pytest.mark.parametrize("index", range(5))
def test_sparse4d_refuses_shapes_that_do_not_fit(ext, index):
    given = views()
    given[index] = given[index][:, 1:]
    with pytest.raises(RuntimeError, match=r"pixels|do not fit|level_start_index"):
        ext.deformable_aggregation_forward(*given)


def test_sparse4d_copies_no_features(ext):
    given = views(anchors=200, channels=1024)
    output = ext.deformable_aggregation_forward(*given)
    assert peak_bytes(lambda: ext.deformable_aggregation_forward(*given)) < 1.3 * output.nbytes
