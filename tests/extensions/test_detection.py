"""The real mmcv-lite's ``nms``, ``roi_align`` and focal loss, on the supplied ``mmcv._ext``."""

import math
from itertools import product

import pytest
import torch
import torchvision

ROIS = torch.tensor([[0, 1.0, 2.0, 13.5, 9.0], [1, 4.2, 0.0, 20.0, 15.0], [1, 3.0, 3.0, 3.5, 3.2]])


def greedy_nms(boxes, scores, threshold, offset):
    def area(low, high):
        return (high - low + offset).clamp(min=0).prod()

    def overlap(a, b):
        shared = area(a[:2].maximum(b[:2]), a[2:].minimum(b[2:]))
        return shared / (area(a[:2], a[2:]) + area(b[:2], b[2:]) - shared)

    kept = []
    for index in scores.argsort(descending=True).tolist():
        if all(overlap(boxes[index], boxes[other]) <= threshold for other in kept):
            kept.append(index)
    return kept


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nms_honours_the_offset(ops, dtype):
    corners = torch.rand(40, 2) * 6
    boxes, scores = (
        torch.cat([corners, corners + torch.rand(40, 2) * 4], 1).to(dtype),
        torch.rand(40),
    )
    before = boxes.clone()
    kept = [ops.nms(boxes, scores, 0.3, offset)[1].tolist() for offset in (0, 1)]
    assert kept == [greedy_nms(boxes.double(), scores, 0.3, offset) for offset in (0, 1)]
    assert kept[0] != kept[1]
    assert torch.equal(boxes, before)


def test_no_boxes(ops):
    assert ops.nms(torch.empty(0, 4), torch.empty(0), 0.5)[1].tolist() == []
    input = torch.rand(1, 3, 4, 4, requires_grad=True)
    output = ops.roi_align(input, torch.empty(0, 5), 2)
    output.sum().backward()
    assert output.shape == (0, 3, 2, 2)
    assert not input.grad.any()


@pytest.mark.parametrize(("sampling_ratio", "aligned"), [(0, True), (2, False)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_roi_align_and_its_gradient(ops, sampling_ratio, aligned, dtype):
    input = torch.randn(2, 3, 8, 11, dtype=dtype, requires_grad=True)
    exact = input.detach().double().requires_grad_()
    grad = torch.randn(3, 3, 2, 4, dtype=dtype)
    output = ops.roi_align(input, ROIS, (2, 4), 0.5, sampling_ratio, "avg", aligned)
    expected = torchvision.ops.roi_align(exact, ROIS.double(), (2, 4), 0.5, sampling_ratio, aligned)
    output.backward(grad)
    expected.backward(grad.double())
    torch.testing.assert_close(output, expected.to(dtype))
    torch.testing.assert_close(input.grad, exact.grad.to(dtype))


@pytest.mark.parametrize(
    ("column", "value"), [(0, 2), (0, -1), (2, torch.nan), (3, torch.inf), (3, 0)]
)
def test_bad_rois_are_refused(ops, column, value):
    rois = ROIS.clone()
    rois[1, column] = value
    with pytest.raises(
        RuntimeError, match=r"rois has the row.*image index below 2 and four finite"
    ):
        ops.roi_align(torch.rand(2, 3, 8, 8), rois, 2)


@pytest.mark.parametrize("shape", list(product((0, 2), repeat=4)), ids=str)
@pytest.mark.parametrize("boxes", [0, 3])
def test_roi_align_on_empty_maps_works_or_says_why(ops, shape, boxes):
    input = torch.rand(shape, requires_grad=True)
    if boxes and 0 in (shape[0], *shape[2:]):
        with pytest.raises(RuntimeError, match=r"no pixel to pool|image index below 0"):
            ops.roi_align(input, ROIS, 2)
    else:
        ops.roi_align(input, ROIS[:boxes], 2).sum().backward()
        assert input.grad.shape == shape


@pytest.mark.parametrize(
    ("size", "scale", "ratio", "message"),
    [
        (0, 1, 0, "the output size"),
        (2, torch.nan, 0, "spatial_scale"),
        (2, 1e30, 0, "four finite"),
        (2, 1e6, 0, "needs more than"),
        (2, 1, 2**16, "needs more than"),
        (2, 1, 2**40, "samples on a bin's side"),
    ],
)
def test_sizes_that_torchvisions_roi_align_cannot_take(ops, size, scale, ratio, message):
    with pytest.raises(RuntimeError, match=message):
        ops.roi_align(torch.rand(2, 3, 8, 8), ROIS, size, scale, ratio)


def test_a_map_too_large_for_torchvisions_indices(ops):
    with pytest.raises(RuntimeError, match="the number of elements in input"):
        ops.roi_align(torch.zeros(1).expand(2, 1, 2**15, 2**15), ROIS, 2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("gamma", "alpha"), [(2.0, 0.25), (0.0, 0.5), (1.5, 0.9)])
def test_focal_loss_is_torchvisions_on_one_hot_targets(ops, dtype, weighted, gamma, alpha):
    input, grad = torch.linspace(-9, 9, 24).view(6, 4).to(dtype), torch.rand(6, 4).to(dtype)
    target = torch.tensor([3, 0, 1, 2, 0, 3 if weighted else 4])  # 4 is the background
    weight = torch.tensor([0.5, 1, 2, 4], dtype=dtype) if weighted else None
    exact = input.double().clone().requires_grad_()
    one_hot = torch.nn.functional.one_hot(target, 5)[:, :4].double()
    expected = torchvision.ops.sigmoid_focal_loss(exact, one_hot, alpha, gamma)
    expected = expected * weight[target, None] if weighted else expected
    input = input.clone().requires_grad_()
    output = ops.sigmoid_focal_loss(input, target, gamma, alpha, weight, "none")
    torch.autograd.backward([output, expected], [grad, grad.double()])
    torch.testing.assert_close([output, input.grad], [expected.to(dtype), exact.grad.to(dtype)])


def test_focal_loss_of_huge_logits_is_finite(ops):
    input = torch.tensor([[-1e4, 1e4], [1e4, -1e4]], requires_grad=True)
    output = ops.sigmoid_focal_loss(input, torch.tensor([0, 0]), 2.0, 0.25, None, "none")
    output.sum().backward()
    floor = -math.log(torch.finfo(torch.float32).tiny)
    torch.testing.assert_close(output, torch.tensor([[0.25 * floor, 0.75 * floor], [0, 0]]))
    torch.testing.assert_close(input.grad, torch.tensor([[-0.25, 0.75], [0, 0]]))


def test_the_background_has_no_class_weight(ops):
    with pytest.raises(RuntimeError, match="weight covers only 2 classes"):
        ops.sigmoid_focal_loss(torch.zeros(1, 2), torch.tensor([2]), 2.0, 0.25, torch.ones(2))
