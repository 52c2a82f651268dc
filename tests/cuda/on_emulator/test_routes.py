"""Which calls reach the kernels, and what each call launches."""

import pytest
import torch
import torchvision

import deform_compat
from deform_compat.cpu.device import Cpu
from deform_compat.cuda import attention, conv
from deform_compat.cuda.device import Cuda
from deform_compat.dispatch import routing
from deform_compat.native import torchvision_op
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.conv.call import ConvTensors
from deform_compat.operators.conv.samples import random_conv
from tests.cuda.on_emulator import ON_EMULATOR
from tests.cuda.support import deterministic_mode
from tests.support.calls import (
    as_leaves,
    assert_matches_reference,
    assert_same_bits,
    ran_on,
    run,
    run_with_gradients,
)
from tests.support.forgetting import forget_probes

pytestmark = ON_EMULATOR
each_operator = pytest.mark.parametrize("random_call", [random_conv, random_aggregate])


@pytest.mark.parametrize("gpu", ["sm_75"], indirect=True)
def test_a_gpu_with_no_bfloat16_gets_no_such_kernel(gpu):
    reasons = routing.reasons("triton", random_conv(dtype=torch.bfloat16))
    assert reasons == ["it needs compute capability 8.0 here, found 7.5"]
    assert gpu.launched == []


@pytest.mark.usefixtures("_no_probe")
@pytest.mark.parametrize(
    ("only", "kernels"),
    [
        ("input", ["conv_backward"]),
        ("weight", ["conv_weight_gradient"]),
        ("bias", []),
        ("mask", ["conv_backward"]),
    ],
)
def test_unwanted_gradients_launch_nothing(gpu, only, kernels):
    deform_compat.patch(backend="triton")
    run_with_gradients(random_conv(), wanted=[name == only for name in ConvTensors._fields])
    assert gpu.launched == ["conv_forward", *kernels]


@each_operator
def test_an_empty_batch_launches_nothing(gpu, random_call):
    deform_compat.patch(backend="triton")
    with ran_on("triton"):
        output, _ = run_with_gradients(random_call(batch=0))
    assert (len(output), gpu.launched) == (0, [])


@each_operator
def test_a_layer_is_probed_once_for_all_sizes(gpu, random_call):
    assert routing.reasons("triton", random_call()) == []
    assert len(gpu.launched) == 1
    assert routing.reasons("triton", random_call(batch=3, size=40, stride=2)) == []
    assert len(gpu.launched) == 1


def test_attention_is_probed_once_for_all_sizes(gpu):
    for sizes in ({}, {"batch": 1, "queries": 3, "levels": [(1, 1), (2, 9), (3, 3)]}):
        call = random_attention(**sizes)._replace(training=True)
        assert routing.reasons("triton", call) == []
        assert gpu.launched == ["attention_forward", "attention_backward"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_probe_passes_the_smallest_layer(dtype):
    call = random_conv(in_channels=1, out_channels=1, dtype=dtype, mask=False, kernel=1)
    assert routing.reasons("triton", call._replace(training=True)) == []


class TestInCudasOrder:
    """CPU tensors stand in for CUDA ones: the same list, and a torchvision with no kernel."""

    @pytest.fixture(autouse=True)
    def _stand_in_for_cuda(self, monkeypatch):
        monkeypatch.setattr(Cpu, "order", Cuda.order)
        monkeypatch.setattr(Cpu, "fast_order", Cuda.fast_order)
        monkeypatch.setattr(torchvision_op, "has_kernel", lambda *_: False)
        routing.candidates.cache_clear()
        deform_compat.patch()
        yield
        routing.candidates.cache_clear()

    @each_operator
    def test_triton_takes_the_call(self, random_call):
        assert_matches_reference(random_call(), "triton")

    def test_triton_takes_attention_unless_its_kernel_is_wrong(self, monkeypatch):
        assert_matches_reference(random_attention(), "triton")
        forget_probes()
        forward = attention.BACKEND.forward
        monkeypatch.setattr(attention.BACKEND, "forward", lambda call: forward(call) * 1.01)
        with pytest.warns(RuntimeWarning, match="failed its probe for 2 heads of 4 channels"):
            assert_matches_reference(random_attention(), "grid_sample")

    def test_portable_takes_over_from_a_kernel_that_is_wrong(self, monkeypatch):
        forward = conv.TritonConv.forward
        monkeypatch.setattr(conv.TritonConv, "forward", lambda *given: forward(*given) * 1.01)
        with pytest.warns(RuntimeWarning, match="triton back end failed its probe.*output is off"):
            assert_matches_reference(random_conv(), "portable")

    def test_deterministic_mode_switched_on_before_the_backward(self):
        call = as_leaves(random_conv())
        with ran_on("triton"):
            output = run(call)
        with deterministic_mode():
            output.sum().backward()
            with ran_on("triton"):
                _, expected = run_with_gradients(call, grad=torch.ones_like(output))
        assert_same_bits(tuple(tensor.grad for tensor in call.tensors), expected)

    @pytest.mark.parametrize(("fast", "dtype"), [(False, torch.float32), (True, torch.float16)])
    def test_autocast(self, fast, dtype):
        call = random_conv()
        call = call._replace(input=call.input.half(), offset=call.offset.half())
        deform_compat.patch(fast=fast)
        with ran_on("triton"), torch.autocast("cpu", torch.float16):
            output = run(call, torchvision.ops.deform_conv2d)
        cast = {
            name: getattr(call, name).to(dtype) for name in ("input", "offset", "weight", "bias")
        }
        assert_same_bits(output, run(call._replace(**cast)).half())
