"""Extensions as projects import them, each on a small tree that is laid out like the project."""

import pickle

import pytest
import torch
import torchvision

from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.extensions.helpers import (
    UNEQUAL,
    assert_close_to_reference,
    fast_backend,
    randomised,
    window_scalars,
    wrapped,
)
from tests.extensions.trees import binding
from tests.support.calls import as_leaves, assert_same_bits, ran_on

LEGACY = """
from torch.autograd import Function

class DCNv2Function(Function):
    def __init__(self, stride): ...
    def forward(self, input): ...

class DCN: ...
"""
FOLDERS = {
    "none": {},
    "empty": {"README.md": ""},
    "only a package": {"__init__.py": ""},
    "wants its build": {"__init__.py": "", "dcn_v2.py": "from ._ext import dcn_v2"},
    "a build for torch 0.4": {
        "dcn_v2.py": "from ._ext import dcn_v2",
        "_ext/__init__.py": "",
        "_ext/dcn_v2/__init__.py": "from torch.utils.ffi import _wrap_function",
    },
    "legacy autograd": {"__init__.py": "", "dcn_v2.py": LEGACY},
    "a package that imports it": {"__init__.py": "from .dcn_v2 import *", "dcn_v2.py": LEGACY},
    "needs a GPU": {"dcn_v2.py": "raise AssertionError('Torch not compiled with CUDA enabled')"},
}


@pytest.mark.filterwarnings("ignore:deform_compat. .* a stand-in takes its place")
@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize("importer", ["dla.py", "necks/up.py"])
def test_dcn_inside_a_package_whatever_its_folder_holds(plant, supplied, folder, importer):
    for name, text in FOLDERS[folder].items():
        plant(f"net/works/DCNv2/{name}", text)
    dots = "." * (1 + importer.count("/"))
    module = supplied(plant(f"net/works/{importer}", f"from {dots}DCNv2.dcn_v2 import DCN"))
    layer, input = randomised(module.DCN(4, 4, 3, 1, 1)), torch.randn(1, 4, 5, 6)
    with ran_on(fast_backend(random_conv())):
        output = layer(input)
    offset, mask = layer.conv_offset_mask(input).split([18, 9], dim=1)
    expected = torchvision.ops.deform_conv2d(
        input, offset, layer.weight, layer.bias, padding=1, mask=mask.sigmoid()
    )
    torch.testing.assert_close(output, expected)
    assert_same_bits(pickle.loads(pickle.dumps(layer))(input), output)


@pytest.mark.parametrize("line", ["import _ext", "from . import _ext"])
def test_a_folder_whose_python_works_keeps_it(plant, supplied, line):
    module = supplied(plant("net/DCNv2/dcn_v2.py", f"{line}\nown = _ext.dcn_v2_forward"))
    assert callable(module.own)


def test_a_projects_own_use_of_the_names_is_left_alone(plant, supplied):
    plant("layers/__init__.py")
    with pytest.raises(ImportError, match="cannot import name 'DCNv2'"):
        supplied(plant("user.py", "from layers import DCNv2"))
    assert supplied(plant("blocks/DCNv2.py", "own = True")).own
    with pytest.raises(ModuleNotFoundError, match="absent"):
        supplied(plant("DCN.py", "import absent"))


def assert_has_torchvisions_values(function, call):
    ours, theirs, grad = as_leaves(call), as_leaves(call), random_grad(call)
    with ran_on(fast_backend(call)):
        output = function(ours)
    expected = torchvision.ops.deform_conv2d(*theirs[:4], *call.window[1:], mask=theirs.mask)
    torch.autograd.backward([output, expected], [grad, grad])
    found = [[t.grad for t in leaves.tensors if t is not None] for leaves in (ours, theirs)]
    torch.testing.assert_close([output, found[0]], [expected, found[1]])


def grouped(modulated, **options):
    call = random_conv(**UNEQUAL, groups=2, offset_groups=2, dtype=torch.float64, **options)
    return call if modulated else call._replace(mask=None)


@pytest.mark.parametrize("modulated", [False, True])
def test_nlspns_dcn(supplied, modulated):
    ext, call = supplied("DCN"), grouped(modulated)
    name, scalars = "modulated_" * modulated + "deform_conv", (*window_scalars(call), 2, 2, 64)
    forward, backward = getattr(ext, f"{name}_forward"), getattr(ext, f"{name}_backward")
    function = wrapped(  # the gradients come in the order of this one's arguments
        lambda x, *rest: forward(x, *rest[-2:], *rest[:-2], *scalars),
        lambda grad, x, *rest: backward(x, *rest[-2:], *rest[:-2], grad, *scalars),
    )
    assert_has_torchvisions_values(
        lambda c: function.apply(c.input, c.offset, *[c.mask] * modulated, c.weight, c.bias), call
    )


@pytest.mark.parametrize("modulated", [False, True])
@pytest.mark.parametrize(("name", "cuda"), [("deform_conv_ext", ""), ("deform_conv_cuda", "_cuda")])
def test_mmcvs_calls_under_other_names(plant, supplied, name, cuda, modulated):
    ext = supplied(plant("project/ops/dcn/layer.py", f"from . import {name} as ext")).ext
    call, spare = grouped(modulated)._replace(bias=None), torch.empty(1)
    scalars = window_scalars(call)
    v1, v2 = [*[scalars[index ^ 1] for index in range(8)], 2, 2], [*scalars, 2, 2, False]

    def forward(x, o, w, *m):
        y = x.new_empty(call.output_shape)
        if modulated:
            run = getattr(ext, f"modulated_deform_conv{cuda}_forward")
            run(x, w, spare, spare, o, *m, y, spare, *v2)
        else:
            getattr(ext, f"deform_conv_forward{cuda}")(x, w, o, y, spare, spare, *v1, 64)
        return y

    def backward(grad, x, o, w, *m):
        dx, do, dw, *dm = [torch.zeros_like(t) for t in (x, o, w, *m)]
        if modulated:
            run = getattr(ext, f"modulated_deform_conv{cuda}_backward")
            run(x, w, spare, spare, o, *m, spare, dx, dw, spare, do, *dm, grad, *v2)
        else:
            getattr(ext, f"deform_conv_backward_input{cuda}")(x, o, grad, dx, do, w, spare, *v1, 64)
            run = getattr(ext, f"deform_conv_backward_parameters{cuda}")
            run(x, o, grad, dw, spare, spare, *v1, 1, 64)
        return dx, do, dw, *dm

    apply = wrapped(forward, backward).apply
    assert_has_torchvisions_values(
        lambda c: apply(c.input, c.offset, c.weight, *[c.mask] * modulated), call
    )


@pytest.mark.parametrize("build", ["cuda", "cpu"])
def test_the_pooling_beside_it(plant, supplied, build):
    ext = supplied(plant("nets/pool.py", f"from . import deform_pool_{build} as ext")).ext
    maps, rois = torch.randn(1, 8, 9, 9), torch.tensor([[0, 1.0, 2, 7, 8]])
    offset, options = torch.randn(1, 2, 3, 3), (False, 1.0, 2, 2, 3, 3, 2, 0.1)
    expected = supplied("_ext").dcn_v2_psroi_pooling_forward(maps, rois, offset, *options)
    found = [torch.empty(1, 2, 3, 3) for _ in expected]
    getattr(ext, f"deform_psroi_pooling_{build}_forward")(maps, rois, offset, *found, *options)
    assert_same_bits(found, list(expected))
    given = (torch.randn(1, 2, 3, 3), maps, rois, offset, found[1])
    expected = supplied("_ext").dcn_v2_psroi_pooling_backward(*given, *options)
    found = [torch.zeros_like(maps), torch.zeros_like(offset)]
    getattr(ext, f"deform_psroi_pooling_{build}_backward")(*given, *found, *options)
    assert_same_bits(found, list(expected))


@pytest.fixture(params=["adet", "maskrcnn_benchmark"])
def project_c(request, plant, supplied):
    plant(f"{request.param}/__init__.py")
    names = ["nms", "ml_nms", "bezier_align_forward", "modulated_deform_conv_backward"]
    for operator in ("roi_align", "roi_pool", "sigmoid_focalloss", "ms_deform_attn"):
        names += [f"{operator}_forward", f"{operator}_backward"]
    plant(f"{request.param}/csrc/vision.cpp", binding(*names))
    return supplied(plant(f"{request.param}/layers.py", f"from {request.param} import _C"))._C


def test_a_projects_own_c_has_our_operators_and_refuses_the_rest(project_c):
    call = random_attention()
    nested = [tensor.unflatten(3, (3, 4)) for tensor in (call.locations, call.weights)]
    with ran_on(fast_backend(call)):
        output = project_c.ms_deform_attn_forward(*call[:2], torch.tensor([0, 63, 83]), *nested, 64)
    assert_close_to_reference(call, output, None, ())
    assert callable(project_c.modulated_deform_conv_backward)
    with pytest.raises(
        NotImplementedError, match="operator bezier_align_forward needs the real compiled"
    ):
        project_c.bezier_align_forward()


@pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
def test_its_roi_operators_are_torchvisions(project_c, name):
    maps, rois = torch.randn(2, 3, 9, 8, requires_grad=True), torch.tensor([[1, 1.0, 2, 13, 15]])
    ratio, grad = [2] * (name == "roi_align"), torch.randn(1, 3, 2, 4)
    expected = getattr(torchvision.ops, name)(maps, rois, (2, 4), 0.5, *ratio)
    with torch.no_grad():
        output = getattr(project_c, f"{name}_forward")(maps, rois, 0.5, 2, 4, *ratio)
        output, given = (output, [rois]) if ratio else (output[0], [maps, rois, output[1]])
        found = getattr(project_c, f"{name}_backward")(grad, *given, 0.5, 2, 4, *maps.shape, *ratio)
    assert_same_bits((output, found), (expected, *torch.autograd.grad(expected, maps, grad)))


def test_its_nms_and_focal_loss(project_c):
    boxes = torch.tensor([[0, 0, 1, 1], [0, 0, 1, 2], [0, 0, 1, 2], [9, 9, 9, 9.0]])
    scores, labels = torch.tensor([0.1, 0.9, 0.2, 0.5]), torch.tensor([1, 1, 2, 1.0])
    assert project_c.nms(boxes, scores, 0.6).tolist() == [1, 3]  # a box includes its last pixel
    assert project_c.ml_nms(boxes, scores, labels, 0.6).tolist() == [1, 2, 3]
    logits, targets = torch.randn(3, 2, requires_grad=True), torch.tensor([0, 2, -1]).int()
    expected = torchvision.ops.sigmoid_focal_loss(logits, torch.tensor([[0, 0], [0, 1.0], [0, 0]]))
    expected, grad = expected * (targets >= 0)[:, None], torch.randn(3, 2)
    with torch.no_grad():
        loss = project_c.sigmoid_focalloss_forward(logits, targets, 2, 2.0, 0.25)
        slope = project_c.sigmoid_focalloss_backward(logits, targets, grad, 2, 2.0, 0.25)
    torch.testing.assert_close(
        (loss, slope), (expected, *torch.autograd.grad(expected, logits, grad))
    )
