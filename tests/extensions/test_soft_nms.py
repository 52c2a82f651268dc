"""The real mmcv-lite's ``soft_nms``, on the supplied ``mmcv._ext``."""

import math

import pytest
import torch
from torchvision.ops import box_iou

# The second box overlaps the first by exactly a half.
BOXES = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]])
SCORES = torch.tensor([0.9, 0.8, 0.6])
WEIGHTS = {
    "naive": lambda overlap: float(overlap < 0.3),
    "linear": lambda overlap: 1 - overlap * (overlap >= 0.3),
    "gaussian": lambda overlap: math.exp(-(overlap**2) / 0.5),
}


def plain_soft_nms(boxes, scores, weight, min_score):
    overlaps = box_iou(boxes, boxes).tolist()
    left, kept = dict(enumerate(scores.tolist())), {}
    while left:
        best = max(left, key=left.get)
        kept[best] = left.pop(best)
        left = {index: score * weight(overlaps[best][index]) for index, score in left.items()}
        left = {index: score for index, score in left.items() if score >= min_score}
    return kept


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("method", WEIGHTS)
def test_soft_nms_is_the_plain_loop(ops, method, offset):
    corners = torch.rand(80, 2) * 10
    boxes, scores = torch.cat([corners, corners + torch.rand(80, 2) * 6], 1), torch.rand(80)
    before = (boxes.clone(), scores.clone())
    dets, indices = ops.soft_nms(boxes, scores, 0.3, 0.5, 0.1, method, offset)
    grown = boxes + torch.tensor([0, 0, offset, offset])
    expected = plain_soft_nms(grown, scores, WEIGHTS[method], min_score=0.1)
    assert indices.tolist() == list(expected)
    assert torch.equal(dets[:, :4], boxes[indices])
    torch.testing.assert_close(dets[:, 4], torch.tensor(list(expected.values())))
    torch.testing.assert_close((boxes, scores), before, rtol=0, atol=0)


def test_an_overlap_at_the_threshold_lowers_the_score(ops):
    dets, indices = ops.soft_nms(BOXES, SCORES, iou_threshold=0.5, method="linear")
    assert indices.tolist() == [0, 2, 1]
    torch.testing.assert_close(dets[:, 4], torch.tensor([0.9, 0.6, 0.4]))


def test_equal_scores_come_in_upstreams_order(ops):
    """The second box is dropped, and the last takes its place."""
    boxes = torch.tensor([0.0, 0, 10, 20, 30])[:, None] + torch.tensor([0, 0, 5, 5])
    assert ops.soft_nms(boxes, torch.ones(5), method="naive")[1].tolist() == [0, 4, 2, 3]


def test_boxes_with_no_area_keep_their_scores_and_do_not_warn(ops, recwarn):
    dets, _ = ops.soft_nms(torch.zeros(3, 4), SCORES, method="linear")
    assert torch.equal(dets[:, 4], SCORES)
    assert not [each for each in recwarn if each.category is RuntimeWarning]


def test_no_boxes(ops):
    dets, indices = ops.soft_nms(torch.empty(0, 4), torch.empty(0))
    assert (dets.shape, indices.shape, indices.dtype) == ((0, 5), (0,), torch.int64)


def test_thousands_of_boxes_in_classes(ops):
    boxes, scores = BOXES.repeat(1000, 1), SCORES.repeat(1000)
    classes = torch.arange(1000).repeat_interleave(3)
    dets, _ = ops.batched_nms(boxes, scores, classes, {"type": "soft_nms", "iou_threshold": 0.3})
    torch.testing.assert_close(dets[:, 4], torch.tensor([0.9, 0.6, 0.4]).repeat_interleave(1000))


def test_torch_compile_leaves_the_loop_alone(ext):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    softnms = torch.compile(ext.softnms, backend=backend)
    assert softnms(BOXES, SCORES, torch.empty(3, 5), 0.3, 0.5, 0.001, 1, 0).tolist() == [0, 2, 1]
    assert not any("argmax" in code for code in graphs)


@pytest.mark.parametrize(
    ("rows", "sigma", "method", "message"),
    [(2, 0.5, 1, "dets has shape"), (3, 0, 2, "sigma must be"), (3, 0.5, 3, "method must be")],
)
def test_bad_arguments_are_refused(ext, rows, sigma, method, message):
    dets = torch.zeros(rows, 5)
    with pytest.raises(RuntimeError, match=message):
        ext.softnms(BOXES, SCORES, dets, 0.3, sigma, 0.001, method, 0)
    assert not dets.any()
