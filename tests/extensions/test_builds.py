"""A build at import that fails. A stand-in plays the compiler."""

from importlib import import_module

import pytest
import torch

import deform_compat
from deform_compat.operators.conv.samples import random_conv
from tests.extensions.helpers import assert_close_to_reference, fast_backend, window_scalars
from tests.extensions.trees import binding
from tests.support.calls import ran_on

LOAD = """
import os
from torch.utils.cpp_extension import load
sources = [os.path.join(os.path.dirname(__file__), "src", "ext.cpp"), "absent.cu"]
{}
"""


@pytest.fixture
def build(plant, monkeypatch):
    monkeypatch.setenv("SETUPTOOLS_USE_DISTUTILS", "stdlib")  # another test may have loaded that
    from torch.utils import cpp_extension

    def fail(*arguments, **options):
        raise RuntimeError("no nvcc")

    def build(*names, line="ext = load('ops', sources)"):
        plant("project/op/src/ext.cpp", binding(*names))
        return import_module(plant("project/op/layer.py", LOAD.format(line))).ext

    monkeypatch.setattr(cpp_extension, "load", fail)
    deform_compat.patch(extensions=True)
    yield build
    deform_compat.unpatch()
    assert cpp_extension.load is fail


def warns():
    return pytest.warns(RuntimeWarning, match=r"failed to build \(RuntimeError: no nvcc\)")


def test_dcnv4_is_supplied(build):
    with warns():
        ext = build("dcnv4_forward", "dcnv4_backward", "flash_deform_attn_forward")
    assert ext.dcnv4_forward.__signature__ == import_module("DCNv4.ext").dcnv4_forward.__signature__


def test_dcn_and_d3d_bind_the_same_names_and_are_told_by_their_arguments(build):
    with warns():
        forward = build("deform_conv_forward", "deform_conv_backward").deform_conv_forward
    call = random_conv(mask=False)
    tensors = (call.input, call.weight, call.bias, call.offset)
    with ran_on(fast_backend(call)):
        output = forward(*tensors, *window_scalars(call), 1, call.offset_groups, 64)
    assert_close_to_reference(call, output, None, ())

    volume, weight, bias = torch.randn(1, 2, 3, 4, 5), torch.randn(3, 2, 3, 3, 3), torch.randn(3)
    output = forward(volume, weight, bias, torch.zeros(1, 81, 3, 4, 5), 3, 3, 3, *[1] * 12)
    torch.testing.assert_close(output, torch.conv3d(volume, weight, bias, padding=1))
    with pytest.raises(TypeError, match="deform_conv_forward got 16 arguments, expected"):
        forward(*tensors, *[1] * 12)


def test_a_function_that_we_lack_raises_when_called(build):
    with warns():
        ext = build("deform_conv_forward_cpu", "their_own")
    with pytest.raises(NotImplementedError, match="their_own needs the real compiled extension"):
        ext.their_own()


def test_a_sibling_is_supplied_beside_a_known_extension(build, plant):
    plant("project/dcn/src/vision.cpp", binding("dcn_v2_forward"))
    with warns():
        assert callable(build("fused_bias_act").fused_bias_act)


@pytest.mark.parametrize("their_own", [[], ["their_own"]])
@pytest.mark.filterwarnings("ignore:deform_compat")
def test_a_project_that_copes_gets_ours_only_if_we_have_it_all(build, their_own):
    line = "try: ext = load('ops', sources)\nexcept RuntimeError: ext = None"
    assert (build("dcnv3_forward", *their_own, line=line) is None) == bool(their_own)


@pytest.mark.parametrize("names", [(), ("fused_bias_act",), ("deform_conv3d_forward",)])
def test_any_other_build_keeps_its_error(build, names):
    with pytest.raises(RuntimeError, match="no nvcc"):
        build(*names)


def test_a_build_for_torch_ops_keeps_its_error(build):
    with pytest.raises(RuntimeError, match="no nvcc"):
        build("dcnv3_forward", line="ext = load('ops', sources, is_python_module=False)")
