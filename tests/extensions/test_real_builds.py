"""A build that loads, but refuses a call or gets it wrong. A Python module plays it."""

import warnings
from importlib import import_module

import pytest
import torch

import deform_compat
from deform_compat.checking import reference
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.conv.samples import random_conv
from deform_compat.report import findings
from deform_compat.settings import state
from tests.extensions.helpers import assert_agrees, geometry, packed, window_scalars, wrapped
from tests.rebinding.editable import UNGUARDED, autograd_function
from tests.support.calls import as_leaves, ran_on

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
    assert ext.asked == ["cpu"] * 4 + ["meta"]  # each way, in its trial and for the first call
    deform_compat.unpatch()
    assert ext.dcnv3_forward is ext.dcnv3_backward is ext.serve


def test_a_build_without_gpu_support(plant, supplied):
    text = BUILD.format("Not compiled with GPU support", "dcnv3_forward = dcnv3_backward")
    ext = supplied(plant("DCNv3.py", text))
    assert_agrees(lambda call: through_dcnv3(ext, call), random_aggregate())
    assert set(ext.asked) == {"cpu"}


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
    ext.asked.clear()
    through_dcnv3(ext, call)
    assert ext.asked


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
    assert set(ext.asked) == {"cpu"}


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


# It computes with torch's own operators, and then lets a test spoil the results.
ATTENTION_BUILD = """
import torch
from deform_compat.testing import reference_attention

asked, spoil_forward, spoil_backward = [], torch.clone, torch.clone

def ms_deform_attn_forward(value, shapes, starts, locations, weights, im2col_step):
    asked.append(("forward", value.dtype))
    return spoil_forward(reference_attention(value, shapes, locations, weights).to(value.dtype))

def ms_deform_attn_backward(value, shapes, starts, locations, weights, grad, im2col_step):
    asked.append(("backward", value.dtype))
    with torch.enable_grad():
        leaves = [t.detach().requires_grad_() for t in (value, locations, weights)]
        output = reference_attention(leaves[0], shapes, *leaves[1:])
    first, second, third = torch.autograd.grad(output, leaves, grad.double())
    return first, spoil_backward(second), third
"""


@pytest.fixture
def build(plant, supplied, monkeypatch):
    monkeypatch.setattr(state, "findings", {})
    return supplied(plant("MultiScaleDeformableAttention.py", ATTENTION_BUILD))


def attend(build, call):
    levels = call.spatial_shapes, torch.tensor([0, 63, 83])
    function = wrapped(
        lambda x, *rest: build.ms_deform_attn_forward(x, *levels, *rest, im2col_step=64),
        lambda grad, x, *rest: build.ms_deform_attn_backward(x, *levels, *rest, grad, 64),
    )
    return function.apply(call.value, *[t.unflatten(3, (3, 4)) for t in call.tensors[2:]])


def assert_is_right(build, call, tolerance=1e-4):
    ours, theirs = as_leaves(call), as_leaves(call)
    outputs = attend(build, ours), reference.expected_output(theirs).to(call.value.dtype)
    torch.autograd.backward([output.sum() for output in outputs])
    results = [[y, *[t.grad for t in c.tensors]] for y, c in zip(outputs, (ours, theirs))]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.filterwarnings("error:deform_compat")
def test_a_right_build_is_tried_once_each_way_and_keeps_its_calls(build):
    random_state, counts = torch.get_rng_state(), dict(state.counts)
    for _ in range(3):
        deform_compat.patch(extensions=True, verify=True, backend="native")
        assert_is_right(build, random_attention(whole=True))
    assert [way for way, _ in build.asked].count("forward") == 4
    assert [way for way, _ in build.asked].count("backward") == 4
    assert state.counts == counts
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.filterwarnings("error:deform_compat")
@pytest.mark.parametrize("way", ["forward", "backward"])
@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (torch.zeros_like, "all zeros"),
        (torch.rand_like, "off by"),
        (lambda result: result * torch.nan, "off by nan"),
    ],
    ids=["zeros", "old memory", "NaN"],
)
def test_a_wrong_build_loses_its_calls_with_one_warning(build, way, spoil, said):
    setattr(build, f"spoil_{way}", spoil)
    call = random_attention()
    with pytest.warns(RuntimeWarning, match=f"{way} gives wrong results on cpu") as caught:
        assert_is_right(build, call._replace(value=call.value * 0))  # which alone would not tell
    build.asked.clear()
    deform_compat.unpatch()
    deform_compat.patch(extensions=True)
    with ran_on("cpu"):
        assert_is_right(build, call)
    assert (len(caught), build.asked) == (1, [])
    (line,) = [line for line in findings.lines(state.settings) if "wrong results" in line]
    assert line.startswith(f"MultiScaleDeformableAttention.ms_deform_attn_{way}: taken over on cpu")
    assert said in line


@pytest.mark.filterwarnings("ignore:deform_compat.*wrong results")
def test_a_pending_backward_does_not_go_to_a_wrong_build_after_the_undo(build):
    build.spoil_forward = build.spoil_backward = torch.zeros_like
    ours, exact, later = [as_leaves(random_attention()) for _ in range(3)]
    reference.expected_output(exact).sum().backward()
    for _ in range(2):
        deform_compat.patch(extensions=True)
        output = attend(build, ours)
        deform_compat.unpatch()
    output.sum().backward()
    torch.testing.assert_close(ours.locations.grad, exact.locations.grad, rtol=1e-4, atol=1e-4)

    build.asked.clear()
    attend(build, later).sum().backward()
    assert [way for way, _ in build.asked] == ["forward", "backward"]
    assert not hasattr(build.ms_deform_attn_forward, "__wrapped__")
    assert not hasattr(build.ms_deform_attn_backward.__wrapped__, "__wrapped__")


def test_an_empty_first_call_proves_nothing(build):
    build.spoil_forward = torch.zeros_like
    attend(build, random_attention(queries=0))
    with pytest.warns(RuntimeWarning, match="wrong results"):
        assert_is_right(build, random_attention())


@pytest.mark.stand_in("gadget")
@pytest.mark.filterwarnings("ignore:deform_compat.*wrong results on gadget")
def test_it_proves_itself_on_each_device(plant, supplied):
    text = ATTENTION_BUILD.replace(".to(value.dtype))", ".to(value.dtype).to(value.device))")
    build = supplied(plant("MultiScaleDeformableAttention.py", text))
    build.spoil_forward = lambda result: result if result.is_cpu else torch.zeros_like(result)
    expected = attend(build, random_attention())
    torch.testing.assert_close(attend(build, random_attention(device="gadget")).cpu(), expected)
    assert sum(deform_compat.stats().values()) == 1
    attend(build, random_attention())
    assert sum(deform_compat.stats().values()) == 1


IDLE_BUILD = """
def deform_conv_forward_cuda(input, weight, offset, output, *rest): output.zero_()
def deform_conv_backward_input_cuda(*arguments): pass
def deform_conv_backward_parameters_cuda(*arguments): pass
"""


def test_a_build_that_leaves_its_buffers_alone(plant, supplied):
    plant("deform_conv_cuda.py", IDLE_BUILD)
    text = autograd_function(**UNGUARDED)
    function, call = supplied(plant("net.py", text)).convolve, random_conv(offset_groups=1)
    with pytest.warns(RuntimeWarning, match="its output is all zeros"):
        assert_agrees(lambda c: function(*c[:3]), call._replace(mask=None, bias=None))


@pytest.mark.parametrize(
    ("said", "dtypes"),
    [
        (""""ms_deform_attn_forward_cuda" not implemented for 'BFloat16'""", [torch.bfloat16]),
        (
            "CUDA error: no kernel image is available for execution on the device",
            [torch.bfloat16, torch.float32],
        ),
    ],
    ids=["dtype", "architecture"],
)
def test_we_take_a_call_for_which_it_has_no_kernel(build, said, dtypes):
    def refuse(result):
        if result.dtype in dtypes:
            raise RuntimeError(said)
        return result

    build.spoil_forward = build.spoil_backward = refuse
    with warnings.catch_warnings(), ran_on("cpu", 2 * len(dtypes)):
        warnings.simplefilter("error")
        for dtype in [torch.bfloat16, torch.float32] * 2:
            assert_is_right(build, random_attention(dtype=dtype), 0.1 if dtype in dtypes else 1e-4)
    assert said in str(findings.lines(state.settings)).replace("\\'", "'")
