"""The real mmcv-lite's RoIPool, and its RoIAlign with ``pool_mode="max"``, against plain loops."""

import math
from itertools import product

import pytest
import torch

# In a map of 8 x 11 at half scale: inside, over two edges, within a pixel, and off the map.
ROIS = torch.tensor(
    [
        [0, 1.3, 2.1, 13.4, 9.3],
        [1, -5.1, 4.3, 15.6, 21.3],
        [1, 3.1, 3.1, 3.5, 3.2],
        [0, 40.1, 1.2, 50.3, 9.4],
    ]
)
SIZE = (2, 3)


def by_bins(value_of_bin):
    bins = product(ROIS.tolist(), range(SIZE[0]), range(SIZE[1]))
    values = [value_of_bin(int(roi[0]), roi[1:], row, column) for roi, row, column in bins]
    return torch.stack(values).view(len(ROIS), *SIZE, -1).permute(0, 3, 1, 2)


def pooled(maps):
    def pixels(first, last, number, bins):
        start, step = first / 2, (last + 1 - first) / 2 / bins
        begin, end = math.floor(start + number * step), math.ceil(start + (number + 1) * step)
        return slice(max(begin, 0), max(end, 0))

    def value_of_bin(image, box, row, column):
        rows, columns = pixels(*box[1::2], row, SIZE[0]), pixels(*box[::2], column, SIZE[1])
        window = maps[image, :, rows, columns].flatten(1)
        return window.max(1).values if window.numel() else window.sum(1)

    return by_bins(value_of_bin)


def greatest_samples(maps, ratio, aligned):
    def shares(first, last, number, bins, length):
        """Each sample's share of each pixel along one axis."""
        step = max((last - first) / 2, 0 if aligned else 1) / bins
        count = ratio or math.ceil(step)
        places = first / 2 - aligned / 2 + (number + (torch.arange(count) + 0.5) / count) * step
        distances = places.clamp(0, length - 1)[:, None] - torch.arange(length)
        is_inside = (places >= -1) & (places <= length)
        return ((1 - distances.abs()).clamp(min=0) * is_inside[:, None]).to(maps.dtype)

    def value_of_bin(image, box, row, column):
        down, across = shares(*box[1::2], row, SIZE[0], 8), shares(*box[::2], column, SIZE[1], 11)
        return (down @ maps[image] @ across.T).flatten(1).max(1).values

    return by_bins(value_of_bin)


def assert_same_with_gradients(output, expected, maps):
    grad = torch.randn_like(expected)
    found, wanted = (torch.autograd.grad(each, maps, grad) for each in (output, expected))
    torch.testing.assert_close((output, found), (expected, wanted))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_roi_pool_rounds_each_bin_and_not_the_box(ops, dtype):
    maps = torch.randn(2, 3, 8, 11, dtype=dtype, requires_grad=True)
    assert_same_with_gradients(ops.roi_pool(maps, ROIS.to(dtype), SIZE, 0.5), pooled(maps), maps)


def test_roi_pool_in_a_half_type(ops):
    maps = torch.randn(2, 3, 8, 11).bfloat16()
    assert torch.equal(ops.roi_pool(maps, ROIS, SIZE, 0.5), pooled(maps))


def test_roi_pool_of_a_reversed_box_is_zero_and_has_no_gradient(ops):
    maps = torch.rand(1, 1, 4, 4, requires_grad=True)
    output = ops.roi_pool(maps, torch.tensor([[0, 2.6, 0, 1.4, 3]]), 1)
    output.sum().backward()
    assert not output.any()
    assert not maps.grad.any()


@pytest.mark.parametrize(("ratio", "aligned"), list(product((0, 2), (False, True))))
def test_roi_align_takes_the_greatest_sample(ops, ratio, aligned):
    maps = torch.randn(2, 3, 8, 11, requires_grad=True)
    output = ops.roi_align(maps, ROIS, SIZE, 0.5, ratio, "max", aligned)
    assert_same_with_gradients(output, greatest_samples(maps, ratio, aligned), maps)


def test_a_box_with_no_samples_gets_mmcvs_lowest_value(ops):
    maps = torch.rand(1, 1, 4, 4, requires_grad=True)
    output = ops.roi_align(maps, torch.tensor([[0, 2.0, 1, 2, 3]]), 1, 1.0, 0, "max", True)
    output.sum().backward()
    assert output.item() == -10000
    assert not maps.grad.any()


@pytest.mark.parametrize(("boxes", "channels"), [(0, 3), (4, 0)])
def test_nothing_to_pool(ops, boxes, channels):
    maps = torch.rand(2, channels, 8, 11, requires_grad=True)
    for layer in (ops.RoIPool(SIZE), ops.RoIAlign(SIZE, pool_mode="max")):
        output = layer(maps, ROIS[:boxes])
        assert output.shape == (boxes, channels, *SIZE)
        assert not torch.autograd.grad(output.sum(), maps)[0].any()


def test_a_box_of_an_absent_image_is_refused(ops):
    for layer in (ops.RoIPool(SIZE), ops.RoIAlign(SIZE, pool_mode="max")):
        with pytest.raises(RuntimeError, match="image index below 1"):
            layer(torch.rand(1, 3, 8, 11), ROIS)


@pytest.mark.parametrize(
    ("argmax", "message"),
    [
        (torch.full((4, 1, *SIZE), 88, dtype=torch.int32), "a place among 88 pixels"),
        (torch.full((4, 1, *SIZE), -2, dtype=torch.int32), "a place among 88 pixels"),
        (torch.zeros(3, 1, *SIZE, dtype=torch.int32), "argmax must be int32 in shape"),
    ],
)
def test_places_that_are_not_on_the_map_are_refused(ext, argmax, message):
    grad_input = torch.zeros(2, 1, 8, 11)
    with pytest.raises(RuntimeError, match=message):
        ext.roi_pool_backward(torch.ones(4, 1, *SIZE), ROIS, argmax, grad_input, *SIZE, 0.5)
    assert not grad_input.any()
