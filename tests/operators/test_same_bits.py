"""A bare ``patch()`` keeps the bits of what torchvision computes rightly.

In float16, torchvision's bits are kept only with ``backend="native"``.
"""

import pytest
import torch
from hypothesis import given, settings

import deform_compat
from deform_compat.core.dtypes import dtype_name
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.support.calls import as_leaves, assert_same_bits, ran_on, run, run_with_gradients
from tests.support.parity.strategies import convolutions
from tests.support.ways import each_way, early_name, needs_torchvision_float16, own_backend

FLOAT16 = pytest.param(torch.float16, marks=needs_torchvision_float16)


def assert_patch_keeps_bits(compute, dtype=None):
    deform_compat.unpatch()
    expected = compute()
    deform_compat.patch(backend="native" if dtype == torch.float16 else None)
    assert_same_bits(compute(), expected)
    assert set(deform_compat.stats()) == {"native"}


@each_way
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, FLOAT16], ids=dtype_name)
def test_outputs_and_gradients(way, dtype):
    @settings(max_examples=8)
    @given(convolutions())
    def keeps(options):
        call = random_conv(dtype=dtype, **options)
        assert_patch_keeps_bits(lambda: run_with_gradients(call, way), dtype)

    keeps()


@each_way
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64], ids=dtype_name
)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_bias_of_another_dtype(way, dtype, autocast):
    call = random_conv()
    call = call._replace(bias=(call.bias * 9).to(dtype))
    with torch.autocast("cpu", enabled=autocast):
        assert_patch_keeps_bits(lambda: run(call, way))
    if dtype in (torch.float16, torch.bfloat16):  # torchvision has no backward for the others.
        assert_patch_keeps_bits(lambda: run_with_gradients(call, way))


@each_way
@pytest.mark.parametrize("dtype", [torch.float32, FLOAT16], ids=dtype_name)
def test_tensors_of_one_dtype_under_cpu_autocast(way, dtype):
    call = as_leaves(random_conv(dtype=dtype))

    def compute():
        with torch.autocast("cpu"):
            output = run(call, way)
        return output, torch.autograd.grad(output, call.tensors, random_grad(call))

    assert_patch_keeps_bits(compute, dtype)


@each_way
def test_far_offsets_beside_ordinary_ones(way):
    call = random_conv(mask=False)
    call.offset[0, :2, 3, 3] = torch.tensor([2e9, -2e9])
    assert_patch_keeps_bits(lambda: run_with_gradients(call, way))


@each_way
def test_create_graph(way):
    call = as_leaves(random_conv())
    assert_patch_keeps_bits(
        lambda: torch.autograd.grad(
            run(call, way), call.tensors, random_grad(call), create_graph=True
        )
    )


@each_way
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients(way):
    call = as_leaves(random_conv())
    grads = torch.stack([random_grad(call), random_grad(call) ** 2])
    assert_patch_keeps_bits(
        lambda: torch.autograd.grad(run(call, way), call.tensors, grads, is_grads_batched=True)
    )


@each_way
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(way):
    call = as_leaves(random_conv())

    def compute():
        inputs = torch.stack([call.input, call.input**2])
        output = torch.vmap(lambda input: run(call._replace(input=input), way))(inputs)
        return output, torch.autograd.grad(output.square().sum(), call.tensors)

    assert_patch_keeps_bits(compute)


@each_way
def test_a_lazily_negated_input(way):
    call = random_conv()
    call = call._replace(input=torch.complex(call.input, call.input).conj().imag)
    assert call.input.is_neg()
    assert_patch_keeps_bits(lambda: run(call, way))


@pytest.mark.parametrize("long_side", ["height", "width"])
def test_a_side_above_16384_keeps_them_only_if_native_is_forced(long_side):
    def line(length):
        size = (1, length) if long_side == "width" else (length, 1)
        return random_conv(batch=1, in_channels=1, out_channels=1, size=size)

    longest_kept = line(16384)
    too_long = line(16385)
    expected = run(too_long, early_name)
    assert_patch_keeps_bits(lambda: run(longest_kept, early_name))
    with ran_on(own_backend()):
        assert not torch.equal(run(too_long, early_name), expected)
    with deform_compat.patched(backend="native"), ran_on("native"):
        assert_same_bits(run(too_long, early_name), expected)
