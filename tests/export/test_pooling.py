"""Exported RoI pooling, on other boxes than its example's. tests/export/matrix has each layer."""

import io
import math

import pytest
import torch

import deform_compat
from deform_compat.extensions.roi_pooling import aligned
from deform_compat.extensions.roi_pooling.layout import PoolTensors
from tests.export.models import needs_jit
from tests.export.onnx_files import WITHOUT_DYNAMO, onnxruntime
from tests.support.processes import slow

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = ("maps", "rois", "offset")
FREE_AXES = ((0, 2, 3), (0,), (0,))
SMALL = [[0, 1, 1, 4, 5], [1, 2, 0, 6, 3], [1, 0, 0, 2, 2]]
# These need more samples than any of the small ones, cross the edges, or are empty.
OTHERS = [[2, -9, -7, 30, 41], [0, 3.5, 2.25, 19, 4], [1, 5, 5, 5, 5], [1, 90, 90, 99, 99]]
OTHERS += [[2, 8, 9, 2, 3]]


def mmcv_pooling(sampling_ratio):
    ops = pytest.importorskip("mmcv.ops", reason="mmcv-lite is not installed")
    return ops.DeformRoIPool((2, 2), 0.5, sampling_ratio)


def dcnv2_pooling(_):
    import dcn_v2

    return dcn_v2.DCNv2Pooling(0.5, 4, 2, False, group_size=2, part_size=2, trans_std=0.2)


def arguments(boxes, shape=(3, 8, 11, 13)):
    torch.manual_seed(0)
    rois = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 5)
    return torch.randn(shape), rois, torch.randn(len(boxes), 2, 2, 2)


def traced(layer, example):
    return torch.jit.trace(layer, example)


def program(layer, example):
    if torch.__version__ < "2.9":
        pytest.skip("torch.export is too young")
    free = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in FREE_AXES]
    return torch.export.export(layer, example, dynamic_shapes=free).module()


def legacy_onnx(layer, example):
    file = io.BytesIO()
    free = {name: {axis: f"{name}{axis}" for axis in axes} for name, axes in zip(NAMES, FREE_AXES)}
    options = {"opset_version": 11, "input_names": [*NAMES], "dynamic_axes": free, **WITHOUT_DYNAMO}
    torch.onnx.export(layer, example, file, **options)
    return in_onnx_runtime(file.getvalue())


def default_onnx(layer, example):
    free = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in FREE_AXES]
    options = {"input_names": NAMES, "dynamic_shapes": free, "dynamo": True, "verbose": False}
    exported = torch.onnx.export(layer, example, **options)
    return in_onnx_runtime(exported.model_proto.SerializeToString())


def in_onnx_runtime(file):
    session = onnxruntime.InferenceSession(file)
    return lambda *tensors: torch.from_numpy(
        session.run(None, {name: tensor.numpy() for name, tensor in zip(NAMES, tensors)})[0]
    )


each_pooling = pytest.mark.parametrize(
    ("make", "sampling_ratio"), [(mmcv_pooling, 0), (mmcv_pooling, 2), (dcnv2_pooling, None)]
)


@each_pooling
@pytest.mark.parametrize(
    "export",
    [pytest.param(traced, marks=needs_jit), legacy_onnx, slow(program), slow(default_onnx)],
)
def test_an_exported_pooling_is_right_for_other_boxes(export, make, sampling_ratio):
    deform_compat.patch(extensions=True)
    layer = make(sampling_ratio).eval()
    graph = export(layer, arguments(SMALL, shape=(2, 8, 6, 7)))
    for boxes in (OTHERS, OTHERS[:1], []):
        torch.testing.assert_close(graph(*arguments(boxes)), layer(*arguments(boxes)))

    maps, rois, offset = arguments(OTHERS)
    maps[2, :, 0, 0] = offset[1, 0, 0, 0] = math.nan
    expected = layer(maps, rois, offset)
    assert 0 < expected.isnan().sum() < expected.numel() / 2
    torch.testing.assert_close(graph(maps, rois, offset), expected, equal_nan=True)

    # The layer itself raises an error for each of these boxes, and for the offset below.
    bad = [[image, 1, 1, 4, 4] for image in (3, -1, -0.5, math.nan, math.inf, 1e30)]
    bad += [[0, 1, math.nan, 4, 4]]
    is_nan = graph(*arguments([*bad, SMALL[0]], shape=(3, 8, 6, 6))).isnan().flatten(1)
    assert is_nan[:-1].all()
    assert not is_nan[-1].any()

    maps, rois, offset = arguments(SMALL)
    try:
        output = graph(maps, rois, offset[:1])
    except Exception:
        return
    assert output.isnan().all()


class DividesByReciprocal(torch.overrides.TorchFunctionMode):
    """A stand-in for OpenVINO, and for CUDA's division by a number."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.div:
            return args[0] * (1 / args[1])
        return function(*args, **(kwargs or {}))


def test_a_bin_of_whole_pixels_has_its_samples_however_the_division_rounds():
    options = aligned.Aligned((7, 7), spatial_scale=1.0, sampling_ratio=0, gamma=0.1)
    tensors = PoolTensors(torch.zeros(1, 1, 64, 64), torch.tensor([[0, 4, 4, 25, 46.0]]), None)
    with DividesByReciprocal():
        assert torch.tensor(21.0) / torch.tensor(7.0) > 3
        assert aligned.lay_out(options, tensors).bins.grid[0].tolist() == [6, 3]


@needs_jit
@each_pooling
def test_a_trace_has_the_layers_gradients(make, sampling_ratio):
    deform_compat.patch(extensions=True)
    layer = make(sampling_ratio)
    maps, rois, offset = arguments(OTHERS)
    leaves = (maps.requires_grad_(), offset.requires_grad_())
    graph = torch.jit.trace(layer, (maps, rois, offset))
    found, expected = [
        torch.autograd.grad(function(maps, rois, offset).square().sum(), leaves)
        for function in (graph, layer)
    ]
    torch.testing.assert_close(found, expected)
