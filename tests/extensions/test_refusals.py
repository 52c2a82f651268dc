"""A build that loads but refuses a device, played by a Python module."""

from importlib import import_module

import pytest
import torch

import deform_compat
from deform_compat.checking import reference
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.conv.samples import random_conv
from deform_compat.report import findings
from deform_compat.settings import state
from tests.extensions.helpers import assert_agrees, geometry, packed, window_scalars, wrapped

BUILD = """
asked, error = [], RuntimeError({!r})

def serve(input, *arguments, **keywords):
    asked.append(input.device.type)
    if input.is_meta:
        return "theirs"
    raise error

{} = serve
"""
V3 = BUILD.format("Not implemented on the CPU", "dcnv3_forward = dcnv3_backward")


def through_dcnv3(ext, call):
    function = wrapped(
        lambda *tensors: ext.dcnv3_forward(*tensors, *geometry(call), 256),
        lambda grad, *tensors: ext.dcnv3_backward(*tensors, *geometry(call), grad, 256),
    )
    return function.apply(*call.tensors)


@pytest.mark.parametrize("patch_first", [False, True])
def test_the_build_keeps_its_device_and_we_take_the_rest_until_unpatch(plant, patch_first):
    deform_compat.patch(extensions=patch_first)
    ext, call = import_module(plant("DCNv3.py", V3)), random_aggregate()
    deform_compat.patch(extensions=True)
    for _ in range(2):
        assert_agrees(lambda call: through_dcnv3(ext, call), call)
    assert ext.dcnv3_forward(call.input.to("meta")) == "theirs"
    assert ext.asked == ["cpu", "cpu", "meta"]
    deform_compat.unpatch()
    assert ext.dcnv3_forward is ext.dcnv3_backward is ext.serve


def test_a_build_without_gpu_support(plant, supplied):
    text = BUILD.format("Not compiled with GPU support", "dcnv3_forward = dcnv3_backward")
    ext = supplied(plant("DCNv3.py", text))
    assert_agrees(lambda call: through_dcnv3(ext, call), random_aggregate())
    assert ext.asked == ["cpu", "cpu"]


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA out of memory"),
        RuntimeError("input tensor has to be contiguous"),
        TypeError("Not implemented on the CPU"),
    ],
    ids=repr,
)
def test_any_other_error_reaches_the_user(plant, supplied, error):
    ext = supplied(plant("DCNv3.py", V3))
    ext.error = error
    with pytest.raises(type(error)) as caught:
        through_dcnv3(ext, random_aggregate())
    assert caught.value is error
    assert deform_compat.stats() == {}


def test_a_bad_call_says_nothing_about_the_device(plant, supplied):
    ext, call = supplied(plant("DCNv3.py", V3)), random_aggregate()
    with pytest.raises(RuntimeError, match="mask"):
        through_dcnv3(ext, call._replace(mask=call.mask[..., 1:]))
    through_dcnv3(ext, call)
    assert ext.asked == ["cpu", "cpu"]


def test_dcnv4(plant, supplied):
    plant("DCNv4/__init__.py", "from DCNv4 import ext")
    plant(
        "DCNv4/ext.py", BUILD.format("Not implemented on the CPU", "dcnv4_forward = dcnv4_backward")
    )
    ext, call = supplied("DCNv4").ext, random_aggregate()
    scalars, last = (*geometry(call), 256), (False, 8, 512, False)
    function = wrapped(
        lambda *tensors: ext.dcnv4_forward(*tensors, *scalars, *last),
        lambda grad, *tensors: ext.dcnv4_backward(*tensors, *scalars, grad, *last),
    )
    assert_agrees(lambda call: function.apply(call.input, packed(call)), call)
    assert ext.asked == ["cpu", "cpu"]


def test_an_mmcv_that_lacks_the_device(plant, supplied):
    said = "modulated_deformable_im2col_impl: implementation for device cuda:0 not found.\n"
    plant("mmcv/__init__.py")
    names = "modulated_deform_conv_forward = carafe_forward"
    ext, call = supplied(plant("mmcv/_ext.py", BUILD.format(said, names))), random_conv()
    output, spare = torch.empty(call.output_shape), torch.empty(0)
    tensors = (call.input, call.weight, call.bias, spare, call.offset, call.mask, output, spare)
    groups = {"group": 1, "deformable_group": call.offset_groups, "with_bias": True}
    ext.modulated_deform_conv_forward(*tensors, *window_scalars(call), **groups)
    expected = reference.expected_output(call)
    torch.testing.assert_close(output, expected.float())
    with pytest.raises(RuntimeError, match="device cuda:0 not found"):
        ext.carafe_forward(call.input)


def test_the_report_says_which_calls_we_took_from_a_build_and_why(plant, supplied, monkeypatch):
    monkeypatch.setattr(state, "findings", {})
    through_dcnv3(supplied(plant("DCNv3.py", V3)), random_aggregate())
    with pytest.warns(RuntimeWarning, match="failed to load"):
        supplied(plant("dcn_v2.py", "raise ImportError('undefined symbol: at')"))
    assert set(findings.lines(state.settings)) >= {
        "DCNv3.dcnv3_forward: taken over on cpu, where it refuses to run "
        "(RuntimeError: Not implemented on the CPU)",
        "dcn_v2: supplied, since it did not load (ImportError: undefined symbol: at)",
    }
