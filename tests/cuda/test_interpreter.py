"""The real kernels under Triton's interpreter. conftest.py gives this file its own process."""

import math
import os
from contextlib import nullcontext

import pytest
import torch
import torchvision

import deform_compat
from deform_compat.checking.comparison import relative_error
from deform_compat.cpu.device import Cpu
from deform_compat.cuda import aggregate, attention, backend, conv, conv_plans
from deform_compat.cuda.device import Cuda
from deform_compat.dispatch import routing
from deform_compat.native import torchvision_op
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.call import AttentionTensors
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.backend import Rounding
from deform_compat.operators.calls import input_of
from deform_compat.operators.conv import CONV1D, CONV3D
from deform_compat.operators.conv.call import ConvTensors
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.cuda import checked_interpreter
from tests.cuda.suite import TritonAggregateParity, TritonAttentionParity, TritonConvParity
from tests.cuda.support import deterministic_mode, fewer_examples, needs_triton
from tests.support.calls import (
    as_leaves,
    assert_matches_reference,
    assert_same_bits,
    ran_on,
    run,
    run_with_gradients,
)
from tests.support.forgetting import forget_probes
from tests.support.parity.suite import Conv3dParity
from tests.support.processes import run_code

# Triton reads the variable as it is imported, so one process cannot both interpret and compile.
pytestmark = [needs_triton, pytest.mark.other_process(env={"TRITON_INTERPRET": "1"})]
TINY = {"batch": 1, "size": 3, "kernel": 1, "padding": 0}
each_operator = pytest.mark.parametrize("random_call", [random_conv, random_aggregate])


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    forget_probes()
    yield checked_interpreter.install(monkeypatch) if os.getenv("TRITON_INTERPRET") else None
    forget_probes()


@pytest.fixture
def _no_probe(monkeypatch):
    """It would double the time of a test that makes the same comparison itself."""
    monkeypatch.setattr(backend, "probe", lambda *args, **kwargs: [])


def with_long_tiles(tiling_of):
    return lambda *arguments: tiling_of(*arguments)._replace(tile_pixels=512)


class _Interpreted:
    dtypes = (torch.float32, torch.float16)

    def make(self, **options):
        """The time goes by taps too, so a test that names no kernel gets four, not nine."""
        return super().make(**{"kernel": 2, **options})

    @pytest.fixture(autouse=True)
    def _quick(self, _no_probe, monkeypatch, request):
        """The time goes by tiles, so the shared suite gets longer ones than a GPU would.

        The cases of tests/cuda/suite.py keep the GPU's own.
        """
        if request.function.__module__ == "tests.support.parity.suite":
            monkeypatch.setattr(conv_plans, "conv_tiling", with_long_tiles(conv_plans.conv_tiling))
            for module in (aggregate, attention):
                monkeypatch.setattr(module, "gather_tiling", with_long_tiles(module.gather_tiling))
            monkeypatch.setattr(conv_plans, "_FULL_GPU", 1)
        with fewer_examples(4):
            yield


class TestConv(_Interpreted, TritonConvParity):
    pass


@pytest.mark.slow
class TestConv3d(_Interpreted, Conv3dParity):
    backend = "triton"


@pytest.mark.newest_triton
@pytest.mark.usefixtures("_no_probe")
@pytest.mark.parametrize("mode", [nullcontext, deterministic_mode])
@pytest.mark.parametrize(
    "make",
    [
        lambda: random_conv(**TINY),
        lambda: random_conv(**TINY, groups=8, dtype=torch.float16),
        lambda: random_aggregate(batch=1, size=3, kernel=2, offset_scale=-1.0),
        lambda: random_attention(batch=1, points=1),
    ],
    ids=["conv", "depthwise", "aggregate", "attention"],
)
def test_each_kernel_once(make, mode):
    deform_compat.patch(backend="triton")
    with mode():
        assert_matches_reference(make(), "triton")


@pytest.mark.parametrize("operator", [CONV1D, CONV3D], ids=lambda operator: operator.short_name)
@pytest.mark.usefixtures("_no_probe")
def test_other_ranks_reach_the_kernels(operator):
    deform_compat.patch(backend="triton")
    assert_matches_reference(operator.sample(batch=1, size=3, kernel=1, padding=0), "triton")


class TestAggregate(_Interpreted, TritonAggregateParity):
    pass


class TestAttention(_Interpreted, TritonAttentionParity):
    def make(self, **options):
        """The time goes by points, so a test that names none gets three, in each level."""
        return TritonAttentionParity.make(self, **{"points": 3, **options})


@pytest.mark.usefixtures("_no_probe")
def test_tf32_operands_are_rounded(monkeypatch):
    """Truncation would take a tenth of a percent off every one of these sums."""
    monkeypatch.setattr(conv.TritonConv, "rounding", lambda *_: Rounding(products=True))
    call = random_conv(**TINY, spread=0.0, mask=False, bias=False)
    almost_one = 1 - 2**-13
    call.input.fill_(almost_one)
    call.weight.fill_(-almost_one)
    call.input.view(torch.int32)[0, 0, 0, 0] = 2**31 - 1  # A carry would undo this NaN of a GPU's.
    deform_compat.patch(backend="triton")
    with ran_on("triton"):
        output = run(call)
    assert output[0, :, 0, 0].isnan().all()
    assert (output[0, :, 1:] == -8).all()
    call.input.fill_(almost_one)
    _, gradients = run_with_gradients(call, grad=torch.full_like(output, almost_one))
    assert (ConvTensors(*gradients).input == -8).all()
    assert (ConvTensors(*gradients).weight == 9).all()


REPEATED = {
    "conv": lambda: random_conv(in_channels=48, out_channels=3, size=(5, 9), kernel=(1, 2)),
    "aggregate": lambda: random_aggregate(channels=264, groups=1, size=3, kernel=1, padding=0),
    "attention": lambda: random_attention(levels=[(2, 2)], points=2, queries=7, depth=64),
}


@pytest.mark.usefixtures("_no_probe")
@pytest.mark.parametrize("layer", REPEATED)
def test_deterministic_training_repeats_in_any_order_of_programs(monkeypatch, layer):
    call = REPEATED[layer]()
    deform_compat.patch(backend="triton")

    def gradients(seed):
        with monkeypatch.context() as patch:
            checked_interpreter.shuffle_programs(patch, seed)
            _, found = assert_matches_reference(call, "triton")
        return found

    assert not torch.equal(input_of(gradients(seed=0)), input_of(gradients(seed=1)))
    with deterministic_mode():
        first = gradients(seed=0)
    with deterministic_mode(warn_only=True):
        assert_same_bits(gradients(seed=1), first)


@pytest.mark.usefixtures("_no_probe")
@pytest.mark.parametrize("size", [1e-30, 1e30, math.inf, math.nan])
def test_deterministic_sums_take_any_magnitude(size):
    call = random_attention(batch=1, levels=[(6, 6)], points=1, queries=4, spread=0.4)
    grad = random_grad(call) * (size if math.isfinite(size) else 1)
    grad[0, 0, 0] = size
    deform_compat.patch(backend="triton")
    _, expected = run_with_gradients(call, grad=grad)
    with deterministic_mode():
        _, found = run_with_gradients(call, grad=grad)
    assert relative_error(AttentionTensors(*found).value, AttentionTensors(*expected).value) < 1e-6


def test_a_users_script_needs_only_the_variable():
    run_code(
        """
        import torch, torchvision, deform_compat

        layer = torchvision.ops.DeformConv2d(2, 3, 1)
        image, offset = torch.randn(1, 2, 4, 4), torch.randn(1, 2, 4, 4)
        expected = layer(image, offset)
        deform_compat.patch(backend="triton")
        with torch.no_grad():
            torch.testing.assert_close(layer(image, offset), expected)
        assert deform_compat.stats()["triton"] == 1
        """
    )


@each_operator
def test_bfloat16_is_declined_even_if_the_variable_is_gone(random_call, monkeypatch):
    deform_compat.patch(backend="triton")
    call = random_call(dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="interpreter computes bfloat16 wrongly"):
        run(call)
    monkeypatch.delenv("TRITON_INTERPRET")
    assert routing.reasons("triton", call)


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
def test_unwanted_gradients_launch_nothing(launched, only, kernels):
    deform_compat.patch(backend="triton")
    run_with_gradients(random_conv(**TINY), wanted=[name == only for name in ConvTensors._fields])
    assert launched == ["conv_forward", *kernels]


@pytest.mark.usefixtures("_no_probe")
def test_an_access_out_of_range_would_be_noticed(monkeypatch):
    call = random_conv(**TINY)
    claimed = conv_plans.call_sizes(random_conv(**{**TINY, "size": 9}))
    monkeypatch.setattr(conv_plans, "call_sizes", lambda *_: claimed)
    deform_compat.patch(backend="triton")
    with pytest.raises(Exception, match="out of range"):
        run(call)


@each_operator
def test_an_empty_batch_launches_nothing(launched, random_call):
    deform_compat.patch(backend="triton")
    with ran_on("triton"):
        output, _ = run_with_gradients(random_call(batch=0))
    assert (len(output), launched) == (0, [])


@each_operator
def test_a_layer_is_probed_once_for_all_sizes(launched, random_call):
    assert routing.reasons("triton", random_call(**TINY)) == []
    assert len(launched) == 1
    assert routing.reasons("triton", random_call(batch=3, size=40, kernel=1, stride=2)) == []
    assert len(launched) == 1


def test_attention_is_probed_once_for_all_sizes(launched):
    layer = {"points": (1, 0, 2), "dtype": torch.float16, "offset_dtype": torch.float32}
    for sizes in ({}, {"batch": 1, "queries": 3, "levels": [(1, 1), (2, 9), (3, 3)]}):
        call = random_attention(**layer, **sizes)._replace(training=True)
        assert routing.reasons("triton", call) == []
        assert launched == ["attention_forward", "attention_backward"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_probe_passes_the_smallest_layer(dtype):
    call = random_conv(in_channels=1, out_channels=1, dtype=dtype, mask=False, **TINY)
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
        assert_matches_reference(random_call(**TINY), "triton")

    def test_triton_takes_attention_unless_its_kernel_is_wrong(self, monkeypatch):
        assert_matches_reference(random_attention(points=1), "triton")
        forward = attention.BACKEND.forward
        monkeypatch.setattr(attention.BACKEND, "forward", lambda call: forward(call) * 1.01)
        with pytest.warns(RuntimeWarning, match="failed its probe for 3 heads of 4 channels"):
            assert_matches_reference(random_attention(points=1, heads=3), "grid_sample")

    def test_portable_takes_over_from_a_kernel_that_is_wrong(self, monkeypatch):
        forward = conv.TritonConv.forward
        monkeypatch.setattr(conv.TritonConv, "forward", lambda *given: forward(*given) * 1.01)
        with pytest.warns(RuntimeWarning, match="triton back end failed its probe.*output is off"):
            assert_matches_reference(random_conv(**TINY), "portable")

    def test_deterministic_mode_switched_on_before_the_backward(self):
        call = as_leaves(random_conv(**TINY))
        with ran_on("triton"):
            output = run(call)
        with deterministic_mode():
            output.sum().backward()
            with ran_on("triton"):
                _, expected = run_with_gradients(call, grad=torch.ones_like(output))
        assert_same_bits(tuple(tensor.grad for tensor in call.tensors), expected)

    @pytest.mark.skipif(torch.__version__ < "2.3", reason="no float16 autocast on a CPU")
    @pytest.mark.parametrize(("fast", "dtype"), [(False, torch.float32), (True, torch.float16)])
    def test_autocast(self, fast, dtype):
        call = random_conv(**TINY)
        call = call._replace(input=call.input.half(), offset=call.offset.half())
        deform_compat.patch(fast=fast)
        with ran_on("triton"), torch.autocast("cpu", torch.float16):
            output = run(call, torchvision.ops.deform_conv2d)
        cast = {
            name: getattr(call, name).to(dtype) for name in ("input", "offset", "weight", "bias")
        }
        assert_same_bits(output, run(call._replace(**cast)).half())
