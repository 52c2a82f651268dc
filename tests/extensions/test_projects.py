"""Extensions as projects import them, each on a small tree that is laid out like the project."""

import pickle
import sys
import warnings

import pytest
import torch
import torchvision

import deform_compat
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.extensions.helpers import (
    UNEQUAL,
    assert_agrees,
    fast_backend,
    randomised,
    window_scalars,
    wrapped,
)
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


REFUSING = """
from torch.autograd import Function

class Unmodulated(Function):
    @staticmethod
    def forward(ctx, input, offset, weight, stride=1, padding=0, dilation=1, groups=1,
                deformable_groups=1, im2col_step=64):
        raise NotImplementedError("theirs")

class Modulated(Function):
    @staticmethod
    def forward(ctx, input, offset, mask, weight, bias=None, stride=1, padding=0, dilation=1,
                groups=1, deformable_groups=1):
        raise NotImplementedError("theirs")

deform_conv, modulated_deform_conv = Unmodulated.apply, Modulated.apply
"""
HOMES = ["basicsr/ops/dcn", "detectron2/layers"]


def convolve(package, call):
    rest = (*call.window[1:], call.groups, call.offset_groups)
    if call.mask is None:
        return package.deform_conv(call.input, call.offset, call.weight, *rest)
    tensors = (call.input, call.offset, call.mask, call.weight, call.bias)
    return package.modulated_deform_conv(*tensors, *rest)


@pytest.mark.parametrize("modulated", [False, True])
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("home", HOMES)
def test_python_that_refuses_a_cpu(plant, home, patch_first, modulated):
    deform_compat.patch(extensions=patch_first)
    plant(f"{home}/deform_conv.py", REFUSING)
    text = "from .deform_conv import deform_conv, modulated_deform_conv"
    __import__(name := plant(f"{home}/__init__.py", text))
    package, call = sys.modules[name], grouped(modulated)
    call = call if modulated else call._replace(bias=None)
    deform_compat.patch(extensions=True)
    assert_agrees(lambda call: convolve(package, call), call)
    deform_compat.patch(fast=True)
    with pytest.raises(NotImplementedError, match="theirs"):
        convolve(package, call)


def test_detectron2_keeps_the_cpu_call_that_it_can_serve(plant, supplied):
    module = supplied(plant("detectron2/layers/deform_conv.py", REFUSING))
    with pytest.raises(NotImplementedError, match="theirs"):
        convolve(module, random_conv(offset_groups=1)._replace(mask=None))


def test_a_function_with_other_parameters_is_left_alone(plant, supplied):
    text = REFUSING.replace("offset, mask, weight", "offset, weight, mask")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        module = supplied(plant("basicsr/ops/dcn/deform_conv.py", text))
    with pytest.raises(NotImplementedError, match="theirs"):
        convolve(module, random_conv())
