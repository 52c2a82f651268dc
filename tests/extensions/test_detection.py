"""The real mmcv-lite's ``nms`` and ``roi_align``, on the supplied ``mmcv._ext``."""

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


def test_max_pooling_is_refused_by_name(ops):
    with pytest.raises(NotImplementedError, match="pool_mode='max'"):
        ops.RoIAlign(2, pool_mode="max")(torch.rand(2, 3, 8, 8), ROIS)


@pytest.mark.parametrize(
    ("column", "value"), [(0, 2), (0, -1), (2, torch.nan), (3, torch.inf), (3, 0)]
)
def test_bad_rois_are_refused(ops, column, value):
    rois = ROIS.clone()
    rois[1, column] = value
    with pytest.raises(RuntimeError, match="image index below 2 and four finite"):
        ops.roi_align(torch.rand(2, 3, 8, 8), rois, 2)
