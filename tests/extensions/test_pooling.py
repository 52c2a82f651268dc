"""mmcv's and DCNv2's deformable RoI pooling, against a loop over the samples."""

import math
from itertools import product

import pytest
import torch
import torchvision
from torch.utils._python_dispatch import TorchDispatchMode

from deform_compat.extensions.roi_pooling import bins
from tests.extensions.helpers import randomised

# Inside, over two edges, thinner than a pixel, and outside.
ROIS = torch.tensor(
    [[0, 1.3, 2.5, 13.5, 9.0], [1, -4.2, 3, 9, 19], [1, 3, 3, 3.5, 3.2], [0, 40, 40, 44, 45]]
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def samples(image, corner, steps, counts, margin):
    """Of [channels, height, width], those of a grid that lie within the margin. Pairs are x, y."""
    last = torch.tensor(image.shape[:0:-1]) - 1
    places = [corner + steps * torch.tensor(index) for index in product(*map(range, counts))]
    kept = [p for p in places if ((p >= -margin) & (p <= last + margin)).all()]
    grid = torch.stack([corner, *kept])[1:] / last * 2 - 1
    options = {"padding_mode": "border", "align_corners": True}
    return torch.nn.functional.grid_sample(image[None], grid[None, None], **options)[0, :, 0]


def assert_same_with_gradients(output, expected, leaves):
    grad = torch.randn_like(expected)
    found = [(y, torch.autograd.grad(y, leaves, grad)) for y in (output, expected)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("tiny_tiles", [False, True])
@pytest.mark.parametrize("ratio", [0, 3])
def test_mmcvs(ops, ratio, tiny_tiles, monkeypatch):
    if tiny_tiles:
        monkeypatch.setattr(bins, "_TILE", 300)
        monkeypatch.setattr(bins, "_TILE_SIDE", 2)
    input, offset, rois = leaf(2, 3, 8, 11), leaf(4, 2, 2, 3), ROIS.double()
    expected = input.new_zeros(4, 3, 2, 3)
    for (n, roi), row, column in product(enumerate(rois), range(2), range(3)):
        extent = (roi[3:] - roi[1:3]) / 2
        cell = extent / torch.tensor([3, 2])
        counts = [ratio or math.ceil(side) for side in cell]
        steps = cell / torch.tensor(counts)
        corner = roi[1:3] / 2 - 0.5 + cell * torch.tensor([column, row]) + steps / 2
        corner = corner + 0.2 * extent * offset[n, :, row, column]
        found = samples(input[int(roi[0])], corner, steps, counts, margin=1)
        expected[n, :, row, column] = found.sum(1) / math.prod(counts)
    output = ops.deform_roi_pool(input, rois, offset, (2, 3), 0.5, ratio, 0.2)
    assert_same_with_gradients(output, expected, (input, offset))


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("offset", [None, torch.zeros(4, 2, 2, 3).double()], ids=["none", "zeros"])
def test_with_zero_offsets_mmcvs_is_aligned_roi_align(ops, ratio, offset):
    input, rois = leaf(2, 3, 8, 11), ROIS.double()
    output = ops.deform_roi_pool(input, rois, offset, (2, 3), 0.5, ratio, 0.1)
    expected = torchvision.ops.roi_align(input, rois, (2, 3), 0.5, ratio, aligned=True)
    assert_same_with_gradients(output, expected, input)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("boxes", [0, 4])
def test_each_dtype_and_no_boxes(ops, dtype, boxes):
    tensors = [
        t.detach().to(dtype) for t in (leaf(2, 3, 8, 11), ROIS[:boxes], leaf(boxes, 2, 2, 2))
    ]
    results = []
    for input, rois, offset in (tensors, [t.double() for t in tensors]):
        output = ops.deform_roi_pool(input.requires_grad_(), rois, offset, 2, 0.5, 2, 0.1)
        results.append([output, *torch.autograd.grad(output.sum(), input)])
    torch.testing.assert_close(results[0], [t.to(dtype) for t in results[1]])


def test_the_layer_of_mmdets_mdpool_config_trains(ops):
    layer = randomised(
        ops.ModulatedDeformRoIPoolPack(2, 3, deform_fc_channels=8, spatial_scale=0.5)
    )
    layer(torch.randn(2, 3, 8, 11), ROIS).square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize(("classes", "groups", "parts"), [(1, 1, 3), (2, 2, 2)])
def test_dcnv2s(supplied, classes, groups, parts):
    input, offset = leaf(2, 4 * groups**2, 8, 11), leaf(4, 2 * classes, parts, parts)
    expected, rois = input.new_zeros(4, classes, 4 // classes, 3, 3), ROIS.double()
    maps = input.view(2, classes, -1, groups, groups, 8, 11)
    for (n, roi), kind, row, column in product(enumerate(rois), range(classes), range(3), range(3)):
        whole = (roi[1:] + 0.5).floor()
        extent = ((whole[2:] + 1 - whole[:2]) / 2).clamp(min=0.1)
        shift = offset[n, 2 * kind : 2 * kind + 2, row * parts // 3, column * parts // 3]
        corner = (
            whole[:2] / 2 - 0.5 + extent * (torch.tensor([column, row]).double() / 3 + 0.2 * shift)
        )
        image = maps[int(roi[0]), kind, :, row * groups // 3, column * groups // 3]
        found = samples(image, corner, extent / 6, (2, 2), margin=0.5)
        expected[n, kind, :, row, column] = found.sum(1) / max(found.shape[1], 1)
    expected = expected.flatten(1, 2)
    output = supplied("dcn_v2").dcn_v2_pooling(
        input, rois, offset, 0.5, 3, 4, 0, groups, parts, 2, 0.2
    )
    grad, scalars = torch.randn_like(output), (0, 0.5, 4, groups, 3, parts, 2, 0.2)
    wanted = [expected, *torch.autograd.grad(expected, (input, offset), grad)]
    torch.testing.assert_close(
        [output, *torch.autograd.grad(output, (input, offset), grad)], wanted
    )
    ext, tensors = supplied("_ext"), (input.detach(), rois, offset.detach())
    output, count = ext.dcn_v2_psroi_pooling_forward(*tensors, *scalars)
    gradients = ext.dcn_v2_psroi_pooling_backward(grad, *tensors, count, *scalars)
    torch.testing.assert_close([output, *gradients], wanted)


# By pooled size, the bins for which upstream's compiled kernel reads the part before their own.
EARLY_BINS = {
    torch.float32: {7: [], 11: [], 22: [13], 23: [7, 14], 26: [], 29: [15], 37: [3, 6, 12, 24]},
    torch.float64: {7: [], 11: [], 22: [15], 23: [13], 26: [15], 29: [], 37: []},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("size", EARLY_BINS[torch.float32])
def test_a_bin_reads_the_part_that_upstream_rounds_it_to(supplied, size, dtype):
    early = EARLY_BINS[torch.promote_types(dtype, torch.float32)][size]
    parts = torch.tensor([index - (index in early) for index in range(size)])
    # A part's offset is its column and its row, in pixels. So are the values of the two channels.
    ramp = torch.arange(128, dtype=dtype).expand(128, 128)
    input = torch.stack([ramp, ramp.T])[None]
    offset = input[:, :, :size, :size].clone().requires_grad_()
    rois = torch.tensor([[0, 1, 1, size, size]], dtype=dtype)
    pool = supplied("dcn_v2").dcn_v2_pooling
    output = pool(input, rois, offset, 1.0, size, 2, False, 1, size, 1, 1 / size)
    along_a_side = (0.5 + torch.arange(size) + parts).to(dtype).expand(size, size)
    torch.testing.assert_close(output[0], torch.stack([along_a_side, along_a_side.T]))

    (gradient,) = torch.autograd.grad(output.sum(), offset)
    readers = parts.bincount(minlength=size).to(dtype)
    torch.testing.assert_close(gradient[0], readers.outer(readers).expand(2, -1, -1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("size", [22, 23])
def test_a_bin_reads_its_own_group_at_those_sizes(supplied, size, dtype):
    numbers = torch.arange(size**2, dtype=dtype)
    input = numbers.view(1, -1, 1, 1).repeat(1, 1, 2, 2)
    rois = torch.tensor([[0, 0, 0, 1, 1]], dtype=dtype)
    output = supplied("dcn_v2").dcn_v2_pooling(input, rois, input.new(), 1.0, size, 1, True, size)
    torch.testing.assert_close(output.flatten(), numbers)


def test_dcnpooling_starts_as_half_a_pooling(supplied):
    module, input = supplied("dcn_v2"), torch.randn(2, 4, 8, 11)
    layer = module.DCNPooling(0.5, 3, 4, False, trans_std=0.1, deform_fc_dim=8)
    assert [key for key in layer.state_dict() if "weight" in key] == [
        f"offset_mask_fc.{index}.weight" for index in (0, 2, 4)
    ]
    plain = module.DCNv2Pooling(0.5, 3, 4, True)(input, ROIS, input.new())
    torch.testing.assert_close(layer(input, ROIS), plain / 2)


def test_a_nan_offset_spoils_only_its_own_bin(ops):
    offset = torch.zeros(4, 2, 2, 2)
    offset[0, 0, 1, 0] = torch.nan
    output = ops.deform_roi_pool(torch.randn(2, 1, 8, 11), ROIS, offset, 2, 0.5, 2, 0.1)
    assert output.isnan().nonzero().tolist() == [[0, 0, 1, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.zeros(2, 3, 0, 4)}, "no pixel to pool"),
        ({"input": torch.zeros(1, 3, 4, 4)}, "image index below 1"),
        ({"offset": torch.zeros(4, 2, 3, 2)}, r"expected floats in shape \(4, 2, 2, 2\)"),
        ({"rois": ROIS * torch.tensor([1, 1, 1, 1e6, 1e6])}, "needs more than"),
    ],
)
def test_bad_arguments(ops, change, message):
    given = {"input": torch.zeros(2, 3, 4, 4), "rois": ROIS, "offset": None, **change}
    with pytest.raises(RuntimeError, match=message):
        ops.deform_roi_pool(*given.values(), 2)


def test_no_tensor_grows_with_the_samples(ops, monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
            return result

    monkeypatch.setattr(bins, "_TILE", 2**15)
    input, offset = leaf(2, 16, 8, 11), leaf(4, 2, 2, 2)
    with Largest() as largest:
        ops.deform_roi_pool(input, ROIS, offset, 2, 0.5, 32, 0.1).sum().backward()
    assert 2**13 < largest.elements <= 2**15  # all the pixels that are read come to 2**20
