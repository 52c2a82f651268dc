"""Which arithmetic a detector's extension gets, from what its sources bind and compute."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision

from deform_compat.extensions.entry_points import catalogue
from deform_compat.extensions.entry_points.exposing import expose_all
from deform_compat.extensions.sources.bindings import Bindings, bound_in

MODULE = "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {"
# The sources here have only the expressions that tell the variants apart.
OVERLAP = "w = xx2 - xx1 + 1); ovr = inter / (iarea + areas[j] - inter);"
CPU_NMS = f"{OVERLAP} if (ovr >= threshold)\n suppressed; return at::nonzero(kept);"
DECAYS = "(ovr > threshold) weight = 1 - ovr; exp(-(ovr * ovr) / sigma);"
GAUSSIAN = "exp(-std::pow(ovr, 2.0) / sigma); if (s[j] < threshold)"
CUDA_OVERLAP = "return interS / (Sa + Sb - interS); (iou() > nms_overlap_thresh)"
CUDA_NMS = f"max(right - left + 1, 0); {CUDA_OVERLAP} (index({{kept}}).sort(0, false));"
NMS_2 = {
    "cpu/nms_cpu.cpp": OVERLAP.replace(" + 1", "")
    + f"if (ovr > threshold) suppressed; return keep_t.narrow(); {DECAYS}",
    "cuda/nms_kernel.cu": f"max(right - left, 0); {CUDA_OVERLAP} return order_t.index();",
}
ALIGN_V1 = """roi_end_w = (offset_bottom_rois[3] + 1) * spatial_scale;
roi_width = fmaxf((scalar_t)roi_end_w - roi_start_w, 0.);"""
ALIGN_V2 = """offset = aligned ? (T)0.5 : (T)0.0;
roi_end_w = offset_bottom_rois[3] * spatial_scale - offset;"""
POOL = "roi_x2 = (offset_rois[3] + 1) * spatial_scale; bin_x1 = floor(x);"
FOCAL = "c1 = (t == {}); c2 = (t >= 0 & other); x += -c1 * term1 * zp; x += -c2 * term2 * zn;"
CYTHON = """def soft_nms_cpu(boxes_in):
    max(tx1, x1) + 1)
    if ov > iou_thr:  # linear
        weight = 1 - ov
    exp(-(ov * ov) / sigma)"""

# With their last pixels, the first two overlap by exactly 1/2. Without, they overlap by 1/3.
DETS = torch.tensor([[0, 0, 1, 1, 0.8], [0, 0, 1, 3, 0.9], [9, 9, 12, 12, 0.95]])


def binds(**functions):
    return "".join(f'm.def("{name}", &{theirs});' for name, theirs in functions.items())


def both_ways(theirs, name="{}"):
    return binds(**{name.format(way): theirs.format(way) for way in ("forward", "backward")})


def module_for(bindings):
    namespace = {"__name__": "extension"}
    expose_all(namespace, *catalogue.tables_for(bindings))
    del namespace["__name__"]
    return SimpleNamespace(**namespace)


@pytest.fixture
def extension(tmp_path):
    """Writes some sources, and gives our functions for what the first of them binds."""
    torch.manual_seed(0)

    def extension(sources):
        for path, text in sources.items():
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(text)
        return module_for(bound_in([tmp_path / next(iter(sources))]))

    return extension


@pytest.fixture
def glip(extension):
    return extension(
        {
            "vision.cpp": binds(nms="nms", ml_nms="ml_nms", soft_nms="soft_nms"),
            "nms.h": "nms_cpu(dets, scores, threshold);",
            "cpu/nms_cpu.cpp": CPU_NMS,
            "cpu/soft_nms.cpp": OVERLAP + GAUSSIAN,
            "cuda/ml_nms.cu": CUDA_NMS,
        }
    )


def test_one_signature_of_nms_has_three_meanings(extension):
    nms = binds(nms="nms")
    on_cpu = extension({"1/nms_cpu.cpp": CPU_NMS + nms}).nms
    on_cuda = extension({"1/nms_cuda.cpp": nms, "1/nms_kernel.cu": CUDA_NMS}).nms
    sources = {f"2/{path}": text for path, text in {"nms_ext.cpp": nms, **NMS_2}.items()}
    since_2 = extension(sources).nms
    kept = [[f(DETS, at).tolist() for at in (0.4, 0.5)] for f in (on_cpu, on_cuda, since_2)]
    assert kept == [[[1, 2], [1, 2]], [[1, 2], [0, 1, 2]], [[2, 1, 0], [2, 1, 0]]]
    assert since_2(DETS, 0.3).tolist() == [2, 1]
    assert on_cpu(DETS[:0], 0.5).tolist() == []


def test_a_detector_imports_its_nms_and_focal_loss_beside_a_deformable_extension(plant, supplied):
    plant("kit/__init__.py")
    plant("kit/dcn/__init__.py", "from . import deform_conv_ext")
    plant("kit/dcn/src/deform_conv_ext.cpp", MODULE + binds(deform_conv_forward="forward"))
    plant("kit/nms/__init__.py", "from . import nms_cpu, nms_cuda")
    plant("kit/nms/src/nms_cpu.cpp", CPU_NMS + MODULE + binds(nms="nms", turned="nms_rotated"))
    plant("kit/nms/src/nms_cuda.cpp", MODULE + binds(nms="nms"))
    plant("kit/nms/src/nms_kernel.cu", CUDA_NMS)
    plant("kit/loss/__init__.py", "from . import loss_ext")
    plant("kit/loss/src/loss_ext.cpp", MODULE + both_ways("SigmoidFocalLoss_{}"))
    plant("kit/loss/src/cuda/loss.cu", FOCAL.format("d"))
    nms = supplied("kit.nms")
    assert nms.nms_cpu.nms(DETS, 0.5).tolist() == [1, 2]
    assert nms.nms_cuda.nms(DETS, 0.5).tolist() == [0, 1, 2]
    with pytest.raises(NotImplementedError, match="turned"):
        nms.nms_cpu.turned(DETS, 0.5)
    loss = supplied("kit.loss").loss_ext.forward(torch.zeros(1, 2), torch.tensor([0]), 2, 2.0, 0.25)
    torch.testing.assert_close(loss, torch.tensor([[0.25, 0.75]]) * math.log(2) / 4)


def test_without_any_kernel_the_names_decide(extension):
    nms = '#include <torch/extension.h>\nm.def("nms", &f, "non-maximum suppression");'
    files = ("1/nms_cpu.cpp", "2/nms_cuda.cpp", "3/nms_ext.cpp")
    kept = [extension({file: nms}).nms(DETS, 0.5).tolist() for file in files]
    assert kept == [[1, 2], [0, 1, 2], [2, 1, 0]]
    of_the_family = extension({"4/vision.cpp": nms + binds(deform_conv_forward="f")})
    assert of_the_family.nms(DETS[:, :4], DETS[:, 4], 0.5).tolist() == [1, 2]
    assert not hasattr(extension({"5/poly_nms.cpp": nms}), "nms")


def test_the_threshold_is_a_float32(extension):
    nms = extension({"nms_ext.cpp": binds(nms="nms"), **NMS_2}).nms
    three_tenths = torch.tensor([[0, 0, 10, 1, 0.9], [0, 0, 3, 1, 0.8]])
    assert nms(three_tenths, 0.3).tolist() == [0, 1]


@pytest.mark.parametrize("columns", [4, 6, 7, 9])
def test_rotated_and_3d_boxes_are_refused(extension, columns):
    nms = extension({"nms_ext.cpp": binds(nms="nms"), **NMS_2}).nms
    with pytest.raises(RuntimeError, match=r"expected \[count, 5\]"):
        nms(torch.rand(3, columns), 0.5)


def test_maskrcnn_benchmarks_nms_is_inclusive_on_a_cpu_and_its_ml_nms_is_not(glip):
    boxes, scores = DETS[:, :4], DETS[:, 4]
    assert glip.nms(boxes, scores, 0.5).tolist() == [1, 2]
    assert glip.ml_nms(boxes, scores, torch.ones(3), 0.5).tolist() == [0, 1, 2]
    assert glip.ml_nms(boxes, scores, torch.ones(3), 0.4).tolist() == [1, 2]
    assert glip.ml_nms(boxes, scores, torch.arange(3.0), 0.4).tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="labels has shape"):
        glip.ml_nms(boxes, scores, torch.ones(2), 0.4)


def test_glips_soft_nms_is_gaussian_with_a_threshold_on_the_score(glip):
    indices, scores = glip.soft_nms(DETS[:, :4], DETS[:, 4], 0.4, 0.5)
    assert indices.tolist() == [2, 1, 0]
    torch.testing.assert_close(scores, torch.tensor([0.95, 0.9, 0.8 * math.exp(-0.5)]))
    assert glip.soft_nms(DETS[:, :4], DETS[:, 4], 0.5, 0.5)[0].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("sources", "overlap"),
    [
        ({"nms_cpu.cpp": CPU_NMS + DECAYS + binds(soft_nms="soft_nms")}, 1 / 2),
        ({"nms_ext.cpp": binds(soft_nms="soft_nms"), **NMS_2}, 1 / 3),
    ],
    ids=["1.1", "2.0"],
)
def test_mmdets_soft_nms_gives_boxes_scores_and_indices(extension, sources, overlap):
    soft_nms = extension(sources).soft_nms
    expected = torch.column_stack([DETS, torch.arange(3)]).flip(0)
    assert torch.equal(soft_nms(DETS, overlap, 1, 0.5, 0.001), expected)  # It is not inclusive.
    expected[2, 4] *= 1 - overlap
    torch.testing.assert_close(soft_nms(DETS, 0.3, 1, 0.5, 0.001), expected)


def test_the_cython_soft_nms_drops_only_a_box_that_is_touched(extension):
    soft_nms = extension({"soft_nms_cpu.pyx": CYTHON}).soft_nms_cpu
    dets = DETS.numpy().copy()
    kept, indices = soft_nms(dets, 0.3, method=1, sigma=0.5, min_score=0.92)
    assert indices.tolist() == [2, 1]
    assert (kept.dtype, indices.dtype) == (np.float32, np.int64)
    assert np.array_equal(kept, dets[[2, 1]])
    assert np.array_equal(dets, DETS.numpy())


@pytest.mark.parametrize(
    ("name", "theirs"), [("{}", "roi_align_{}_cuda"), ("{}_v1", "ROIAlign_{}V1")]
)
def test_mmdets_first_roi_align_has_the_last_pixel_and_no_least_size(extension, name, theirs):
    ours = vars(extension({"roi_align_cuda.cpp": both_ways(theirs, name), "kernel.cu": ALIGN_V1}))
    ramp = torch.arange(8.0).expand(1, 1, 8, 8)  # A bin's mean is the place of its middle.
    rois = torch.tensor([[0, 4.0, 4, 19, 19], [0, 8, 8, 9, 9], [0, 8, 8, 0, 0], [0, 40, 0, 50, 9]])
    output, gradient = torch.empty(4, 1, 1, 2), torch.zeros(1, 1, 8, 8)
    ours[name.format("forward")](ramp, rois, 1, 2, 0.25, 2, output)
    assert output.flatten().tolist() == [2, 4, 2.125, 2.375, 2, 2, 0, 0]
    ours[name.format("backward")](torch.ones(1, 1, 1, 2), rois[1:2], 1, 2, 0.25, 2, gradient)
    assert gradient[0, 0, 2:4, 2:4].tolist() == [[1.125, 0.375], [0.375, 0.125]]
    assert gradient.sum() == 2


@pytest.mark.parametrize("aligned", [False, True])
def test_mmdets_second_roi_align_is_torchvisions(extension, aligned):
    ours = extension({"ext.cpp": both_ways("ROIAlign_{}V2", "{}_v2"), "v2.cu": ALIGN_V2})
    maps, rois = torch.randn(2, 3, 9, 8, requires_grad=True), torch.tensor([[1, 1.0, 2, 13, 15]])
    expected = torchvision.ops.roi_align(maps, rois, (2, 4), 0.5, 2, aligned)
    grad = torch.randn_like(expected)
    output = ours.forward_v2(maps.detach(), rois, 0.5, 2, 4, 2, aligned)
    gradient = ours.backward_v2(grad, rois, 0.5, 2, 4, *maps.shape, 2, aligned)
    assert torch.equal(output, expected)
    assert torch.equal(gradient, *torch.autograd.grad(expected, maps, grad))


@pytest.mark.parametrize("theirs", ["roi_pooling_{}_cuda", "roi_pooling_{}"])
def test_mmdets_roi_pool(extension, theirs):
    ours = extension({"roi_pool.cpp": both_ways(theirs), "kernel.cu": POOL})
    maps, rois = torch.arange(16.0).view(1, 1, 4, 4), torch.tensor([[0, 0, 0, 2.2, 1.2]])
    output, argmax = torch.empty(1, 1, 1, 2), torch.empty(1, 1, 1, 2, dtype=torch.int32)
    ours.forward(maps, rois, 1, 2, 1.0, output, argmax)
    assert output.flatten().tolist() == argmax.flatten().tolist() == [9, 11]
    gradient = torch.zeros_like(maps)
    ours.backward(output, rois, argmax, 1.0, gradient)
    assert torch.equal(gradient, maps * ((maps == 9) | (maps == 11)))


@pytest.mark.parametrize(
    ("label", "one_hot"),
    [("(d + 1)", [[0, 0], [1, 0], [0, 1], [0, 0]]), ("d", [[1, 0], [0, 1], [0, 0], [0, 0]])],
    ids=["the background is first", "the background is last"],
)
def test_the_focal_loss_follows_its_kernels_labels(extension, label, one_hot):
    ours = extension({"loss.cpp": both_ways("SigmoidFocalLoss_{}"), "loss.cu": FOCAL.format(label)})
    logits, grad, labels = torch.randn(4, 2), torch.randn(4, 2), torch.tensor([0, 1, 2, -1])
    logits[0, 1] = 200  # Upstream has no floor under the log of a wrong "yes".
    leaf = logits.clone().requires_grad_()
    expected = torchvision.ops.sigmoid_focal_loss(leaf, torch.tensor(one_hot).float())
    expected = expected * (labels >= 0)[:, None]
    torch.testing.assert_close(
        (
            ours.forward(logits, labels, 2, 2.0, 0.25),
            ours.backward(logits, labels, grad, 2, 2, 0.25),
        ),
        (expected, *torch.autograd.grad(expected, leaf, grad)),
    )
    with pytest.raises(RuntimeError, match="input has 2 classes, but num_classes is 3"):
        ours.forward(logits, labels, 3, 2.0, 0.25)
    with pytest.raises(RuntimeError, match="target must hold integers"):
        ours.forward(logits, labels.float(), 2, 2.0, 0.25)


def test_what_a_training_script_logs_of_the_build(extension):
    names = ("get_compiler_version", "get_compiling_cuda_version")
    ours = extension({"compiling_info.cpp": binds(**dict(zip(names, names)))})
    assert "deform_compat" in ours.get_compiler_version()
    assert ours.get_compiling_cuda_version() == "not available"


UNSETTLED = {
    "a kernel of their own": {"nms_cuda.cpp": "area = w * h;" + binds(nms="nms")},
    "a kernel in a comment": {"nms_cpu.cpp": f"/* {CPU_NMS} */ area = w * h;" + binds(nms="nms")},
    "another overlap": {
        "nms_cpu.cpp": CPU_NMS.replace("inter);", "inter) - far;") + binds(nms="nms")
    },
    "kernels that disagree": {"nms_ext.cpp": binds(nms="nms"), **NMS_2, "more.cu": CUDA_NMS},
    "a rotated nms": {"nms_cpu.cpp": CPU_NMS + binds(nms="nms_rotated")},
    "a rotated RoIAlign": {"ext.cpp": both_ways("roi_align_rotated_{}_cuda"), "a.cu": ALIGN_V1},
    "a changed RoIAlign": {"ext.cpp": both_ways("roi_align_{}_cuda"), "a.cu": ALIGN_V2},
    "other labels": {"a.cpp": both_ways("SigmoidFocalLoss_{}"), "a.cu": FOCAL.format("d + 2")},
    "a changed fork": {
        "vision.cpp": both_ways("SigmoidFocalLoss_{}", "sigmoid_focalloss_{}"),
        "cuda/SigmoidFocalLoss_cuda.cu": FOCAL.format("d"),
    },
}


@pytest.mark.parametrize("sources", UNSETTLED.values(), ids=UNSETTLED)
def test_what_the_evidence_does_not_settle_is_left_out(extension, sources):
    assert not vars(extension(sources))


@pytest.mark.parametrize(
    ("names", "offered"),
    [
        ("nms roi_pool_forward sigmoid_focalloss_forward soft_nms", 3),
        ("ml_nms bezier_align_forward", 1),
        ("nms roi_align_forward forward", 0),
    ],
)
def test_with_no_sources_only_maskrcnn_benchmarks_family_is_known(names, offered):
    ours = module_for(Bindings(dict.fromkeys(names.split(), "")))
    assert set(vars(ours)) == set(names.split()[:offered])
