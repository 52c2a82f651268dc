"""What needs a real GPU. benchmarks/gpu.py runs this file and then the benchmark."""

import pytest
import torch

import deform_compat
from deform_compat.cuda.requirements import lacks_tensor_cores
from deform_compat.dispatch.routing import choose
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.cuda.suite import (
    TritonAggregateParity,
    TritonAttentionParity,
    TritonConv3dParity,
    TritonConvParity,
)
from tests.cuda.support import deterministic_mode, fewer_examples, needs_triton
from tests.support.calls import (
    assert_close_to,
    assert_matches_reference,
    assert_same_bits,
    ran_on,
    run,
    run_with_gradients,
)
from tests.support.forgetting import forget_probes, forget_times
from tests.support.parity.other_ranks import Conv1dParity

pytestmark = [needs_triton, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
each_operator = pytest.mark.parametrize(
    "random_call", [random_conv, random_aggregate, random_attention]
)


class _OnGpu:
    device = "cuda"
    dtypes = (torch.float32, torch.float16)
    if not lacks_tensor_cores(torch.device(device)):
        dtypes += (torch.bfloat16,)

    @pytest.fixture(autouse=True)
    def _quick(self):
        with fewer_examples(12):
            yield


class TestConv(_OnGpu, TritonConvParity):
    pass


class TestConv1d(_OnGpu, Conv1dParity):
    backend = "triton"


class TestConv3d(_OnGpu, TritonConv3dParity):
    backend = "triton"


class TestAggregate(_OnGpu, TritonAggregateParity):
    pass


class TestAttention(_OnGpu, TritonAttentionParity):
    pass


def overwrite(call, values):
    for tensor, new in zip(call.tensors, values.tensors):
        tensor.copy_(new)


@pytest.fixture
def _forced():
    deform_compat.patch(backend="triton")


@pytest.mark.usefixtures("_forced")
@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_full_size_layer(dtype, precision):
    layer = {"in_channels": 256, "out_channels": 256, "size": (29, 50)}
    torch.set_float32_matmul_precision(precision)
    try:
        assert_matches_reference(random_conv(**layer, dtype=dtype, device="cuda"), "triton")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("_forced")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_full_size_attention(dtype):
    levels = [(50, 67), (25, 34), (13, 17), (7, 9)]
    layer = {"levels": levels, "queries": 900, "heads": 8, "depth": 32}
    assert_matches_reference(random_attention(**layer, dtype=dtype, device="cuda"), "triton")


@each_operator
@pytest.mark.usefixtures("_forced")
def test_a_cuda_graph_captures_forward_and_backward(random_call):
    call = random_call(device="cuda")
    grad = random_grad(call)
    run_with_gradients(call, grad=grad)
    graph = torch.cuda.CUDAGraph()
    with ran_on("triton"), torch.cuda.graph(graph):
        output, gradients = run_with_gradients(call, grad=grad)
    for seed in (1, 2):
        overwrite(call, random_call(seed=seed))
        graph.replay()
        assert_close_to(call, output, grad, gradients)


def test_a_first_call_during_capture_goes_to_portable():
    call = random_aggregate(device="cuda")
    with deform_compat.patched(backend="portable"):
        run(call)
    deform_compat.patch()
    forget_probes()
    forget_times()
    graph = torch.cuda.CUDAGraph()
    with ran_on("portable"), torch.cuda.graph(graph):
        output = run(call)
    graph.replay()
    assert_close_to(call, output, random_grad(call), ())
    run(call)
    assert set(choose(call, forced=None).times) == {"triton", "grid_sample", "portable"}


@each_operator
@pytest.mark.usefixtures("_forced")
def test_the_kernels_wait_for_earlier_work_on_the_current_stream(random_call):
    call = random_call(device="cuda")
    later = random_call(device="cuda", seed=1)
    grad = random_grad(call)
    run_with_gradients(call, grad=grad)
    torch.cuda.synchronize()
    with ran_on("triton"), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # A kernel on any other stream would read the old values.
        overwrite(call, later)
        output, gradients = run_with_gradients(call, grad=grad)
    torch.cuda.synchronize()
    assert_close_to(later, output, grad, gradients)


@each_operator
@pytest.mark.usefixtures("_forced")
def test_a_new_size_does_not_wait_for_the_gpu(random_call):
    run_with_gradients(random_call(device="cuda"))
    sizes = {"queries": 33} if random_call is random_attention else {"size": (16, 33)}
    call = random_call(device="cuda", **sizes)
    grad = random_grad(call)
    torch.cuda.set_sync_debug_mode("error")
    try:
        output, gradients = run_with_gradients(call, grad=grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close_to(call, output, grad, gradients)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="only one GPU")
@each_operator
@pytest.mark.usefixtures("_forced")
def test_a_device_that_is_not_the_current_one(random_call):
    assert_matches_reference(random_call(device="cuda:1"), "triton")
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    ("random_call", "sizes"),
    [
        (random_conv, {"size": 40, "in_channels": 64}),
        (random_aggregate, {"size": 40}),
        (random_attention, {"queries": 900}),
    ],
)
def test_deterministic_training_repeats_its_bits(random_call, sizes):
    deform_compat.patch(fast=True)
    call = random_call(device="cuda", **sizes)
    with deterministic_mode(warn_only=True), ran_on("triton", calls=2):
        assert_same_bits(run_with_gradients(call), run_with_gradients(call))


@pytest.mark.parametrize("fast", [False, True])
def test_autocast(fast):
    call = random_conv(device="cuda")
    call = call._replace(input=call.input.half(), offset=call.offset.half())
    with torch.autocast("cuda"):
        deform_compat.patch(fast=fast)
        output = run(call)
    dtype = torch.float16 if fast else torch.float32
    cast = {name: getattr(call, name).to(dtype) for name in ("input", "offset", "weight", "bias")}
    assert sum(deform_compat.stats().values()) == 1
    assert_same_bits(output, run(call._replace(**cast)).half())
