"""The native back end over stand-ins for torchvision's accelerator kernels."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torchvision.ops import deform_conv2d as early_alias

import deform_compat
from deform_compat.checking.comparison import relative_error
from deform_compat.checking.reference import expected_output
from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.dispatch.routing import reasons
from deform_compat.native import torchvision_op, widened
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvOptions, ConvTensors
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.support.calls import (
    as_leaves,
    assert_matches_reference,
    assert_same_bits,
    ran_on,
    run,
    run_with_gradients,
)
from tests.support.memory import peak_bytes
from tests.support.parity.suite import ConvParity
from tests.support.stand_ins import device

pytestmark = pytest.mark.stand_in("gadget")
ALLOCATIONS = ("empty", "empty_strided")


class TestNative(ConvParity):
    backend = "native"
    device = "gadget"
    dtypes = (torch.float32, torch.bfloat16)

    @pytest.fixture(autouse=True)
    def _kernels(self, torchvision_kernels):
        torchvision_kernels("other")


def operators_run_by(action):
    device.operators.clear()
    device.events.clear()
    result = action()
    assert not +device.events  # no upload, wait or fallback
    return result, [name for name in device.operators if name not in ALLOCATIONS]


MARK_NAN = ["isnan", "any", "masked_fill_"]


@pytest.mark.parametrize("mask", [True, False], ids=["mask", "no-mask"])
@pytest.mark.parametrize(
    ("like", "dtype", "inference", "forward", "backward"),
    [
        ("cuda", torch.float32, [], [], ["clamp"]),
        ("cuda", torch.float16, [], [], ["clamp"]),
        ("mps", torch.float32, [], [], ["clamp"]),
        ("cuda", torch.float64, ["nan_to_num", *MARK_NAN], ["clamp", "nan_to_num", *MARK_NAN], []),
        ("other", torch.float32, ["nan_to_num", *MARK_NAN], ["clamp", "nan_to_num", *MARK_NAN], []),
    ],
    ids=["cuda", "cuda-float16", "mps", "cuda-float64", "other"],
)
def test_the_operators_that_a_bare_patch_adds(
    torchvision_kernels, mask, like, dtype, inference, forward, backward
):
    kernels = torchvision_kernels(like, torchvision_op.FORWARD, torchvision_op.BACKWARD)
    call = random_conv(device="gadget", dtype=dtype, mask=mask, offset_groups=2)
    grad = random_grad(call)

    def counted(function):
        leaves = as_leaves(call)
        wanted = [tensor for tensor in leaves.tensors if tensor is not None]
        inferred, first = operators_run_by(lambda: run(call, function))
        output, second = operators_run_by(lambda: run(leaves, function))
        gradients, third = operators_run_by(lambda: torch.autograd.grad(output, wanted, grad))
        results = [tensor.cpu() for tensor in (inferred, output, *gradients)]
        return results, (first, second, third)

    expected, stock_operators = counted(early_alias)
    deform_compat.patch(backend="native" if dtype == torch.float16 else None)
    with ran_on("native", 2):
        actual, ours = counted(None)
    assert_same_bits(actual, expected)
    assert kernels.given.use_mask == mask
    # torchvision's function fills a dummy for a missing mask. So do we, in the backward too.
    dummy = [] if mask else ["zero_"]
    assert stock_operators == (dummy, dummy, [])
    added = [[name for name in names if name != "zero_"] for names in ours]
    assert added == [inference, forward, backward]
    assert [names.count("zero_") for names in ours] == [len(dummy)] * 3


@pytest.mark.parametrize("like", ["cuda", "other"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_no_bad_offset_becomes_an_address(torchvision_kernels, like, dtype, checkpointed):
    def function(*arguments):
        return checkpoint(deform_compat.deform_conv2d, *arguments, use_reentrant=False)

    torchvision_kernels(like)
    deform_compat.patch()
    call = random_conv(dtype=dtype)
    call.offset[0, :3, 3, 4] = torch.tensor([math.inf, -math.inf, 2.0**31])
    huge = call.with_tensors([tensor.to("gadget") for tensor in call.tensors])
    with ran_on("native", 1 + checkpointed):
        gradients = run_with_gradients(huge, function if checkpointed else None)[1]
    assert_same_bits(gradients, assert_matches_reference(huge, "native")[1])
    call.offset[1, 8, 3, 4] = math.nan
    nan = huge._replace(offset=call.offset.to("gadget"))
    output = run_with_gradients(nan, function if checkpointed else None)[0].cpu()
    assert torch.equal(output.isnan(), expected_output(call).isnan())


@pytest.mark.parametrize(("groups", "offset_groups"), [(2, 1), (2, 3), (6, 2), (3, 3), (2, 6)])
def test_a_nan_offset_spoils_only_the_groups_that_use_it(
    torchvision_kernels, groups, offset_groups
):
    torchvision_kernels("other")
    call = random_conv(in_channels=12, out_channels=6, groups=groups, offset_groups=offset_groups)
    call.offset[1, -1, 2, 3] = math.nan
    with ran_on("native"):
        output = run(call.with_tensors([tensor.to("gadget") for tensor in call.tensors]))
    assert relative_error(output, expected_output(call)) < 1e-5


@pytest.mark.parametrize("name", ["input", "offset", "mask"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_tensor_that_begins_inside_its_storage(torchvision_kernels, name, dtype):
    torchvision_kernels("mps")
    call = random_conv(device="gadget", dtype=dtype)
    expected = run(call, early_alias)
    tensor = getattr(call, name)
    sliced = call._replace(**{name: torch.cat([tensor[:1] * 0, tensor])[1:]})
    assert relative_error(run(sliced, early_alias), expected) > 0.1
    deform_compat.patch(verify=dtype == torch.float32, backend="native")
    with ran_on("native"):
        assert_same_bits(run(sliced).cpu(), expected.cpu())


@pytest.mark.parametrize(
    ("batch", "channels", "side", "kernel", "stride", "declining"),
    [
        (1, 256, 900, 3, 1, []),
        (1, 256, 1000, 3, 1, ["mps", "other"]),  # CUDA then counts in 64 bits
        (64, 256, 128, 3, 1, ["mps"]),  # the others take 32 images at a time
        (32, 256, 1024, 1, 4, ["cuda", "mps", "other"]),  # few columns, but a large input
    ],
)
@pytest.mark.parametrize("like", ["cuda", "mps", "other"])
def test_32_bit_overflow(
    torchvision_kernels, like, batch, channels, side, kernel, stride, declining
):
    def unallocated(*shape):
        return torch.zeros((), device="gadget").expand(shape)

    torchvision_kernels(like)
    input = unallocated(batch, channels, side, side)
    offset = unallocated(batch, 2 * kernel**2, side // stride, side // stride)
    tensors = (input, offset, unallocated(8, channels, kernel, kernel), None, None)
    options = ConvOptions(stride, kernel // 2, 1, zero_edge=False, fast=False)
    found = reasons("native", CONV.validate(ConvTensors(*tensors), options))
    too_large = "the call is too large for torchvision's 32-bit indices"
    assert found == ([too_large] if like in declining else [])


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("offset_dtype", [None, torch.float32], ids=["half", "float32"])
@pytest.mark.parametrize("fast", [False, True])
def test_half_types_go_through_the_float32_kernel(torchvision_kernels, dtype, offset_dtype, fast):
    kernels = torchvision_kernels("cuda")
    deform_compat.patch(fast=fast)
    call = random_conv(device="gadget", dtype=dtype, offset_dtype=offset_dtype, size=(2, 600))
    assert_matches_reference(call, "native")
    assert kernels.launches[-2:] == [torchvision_op.FORWARD, torchvision_op.BACKWARD]
    assert {tensor.dtype for tensor in kernels.given.tensors} == {torch.float32}


class TestHalfTypesInPasses(TestNative):
    dtypes = (torch.bfloat16,)
    test_matches_torchvision = None  # which has no bfloat16

    @pytest.fixture(autouse=True)
    def _always_in_passes(self, monkeypatch):
        monkeypatch.setattr(widened, "_FEW_VALUES", 0)


@pytest.mark.parametrize(("batch", "size"), [(1, (24, 50)), (2, (1, 512))])
def test_float16_takes_no_more_memory_than_torchvision(
    torchvision_kernels, monkeypatch, batch, size
):
    monkeypatch.setattr(widened, "_FEW_VALUES", 2**18)
    torchvision_kernels("cuda")
    shape = {"batch": batch, "size": size, "in_channels": 64, "out_channels": 32}
    call = random_conv(device="gadget", dtype=torch.float16, **shape)
    steps = (lambda: run(call, early_alias), lambda: run_with_gradients(call, early_alias))
    stocks = [peak_bytes(step) for step in steps]
    deform_compat.patch()
    with ran_on("native", 2):
        ours = [peak_bytes(step) for step in steps]
    assert ours[0] <= stocks[0]
    assert ours[1] <= stocks[1]
