"""The kernels, compiled ahead of time for GPUs that need not be present."""

import math
import re
from unittest import mock

import pytest
import torch

from deform_compat.cli.benchmarking import layers
from deform_compat.cuda import attention, conv, launch, requirements
from deform_compat.operators.conv.samples import random_conv

if problem := requirements.triton_problem():
    pytest.skip(problem, allow_module_level=True)
if requirements.is_interpreted():
    pytest.skip("TRITON_INTERPRET is set, so nothing compiles", allow_module_level=True)

import triton
from triton.compiler import CompiledKernel

from tests.cuda import offline
from tests.cuda.support import deterministic_mode
from tests.support.processes import slow

CONV_KERNELS = ["conv_forward", "conv_weight_gradient", "conv_backward"]
AGGREGATE_KERNELS = ["aggregate_forward", "aggregate_backward"]
ATTENTION_KERNELS = ["attention_forward", "attention_backward"]
each_gpu = pytest.mark.parametrize("gpu", ["sm_80", "sm_90"])


def assert_fits(kernel):
    used = offline.resources(kernel)
    most = 64 if kernel.metadata.target.arch >= 90 else 48  # what every NVIDIA GPU gives a block
    assert used.shared_bytes <= most * 1024, kernel.name
    assert used.spilled_bytes <= 64, kernel.name  # a few words come and go with ptxas's version


def gathers_in_vectors(kernel):
    return len(re.findall(r"ld\.global\.v[24]\.b32", kernel.asm["ptx"])) >= 4


@each_gpu
@pytest.mark.parametrize("arithmetic", offline.ARITHMETICS)
def test_the_convolution(gpu, arithmetic):
    kernels = offline.compile_layer(gpu, "256", arithmetic)
    assert [kernel.name for kernel in kernels] == CONV_KERNELS
    operand = {"float16": "f16", "bfloat16": "bf16", "tf32": "tf32"}.get(arithmetic)
    for kernel in kernels:
        assert_fits(kernel)
        assert gathers_in_vectors(kernel)
        matrix_types = re.findall(r"mma\.\S*\.f32\.(\w+)\.", kernel.asm["ptx"])
        assert set(matrix_types) == ({operand} if operand else set())


@each_gpu
@pytest.mark.parametrize("arithmetic", ["float16", "bfloat16", "float32"])
def test_the_aggregation(gpu, arithmetic):
    kernels = offline.compile_layer(gpu, "aggregate", arithmetic)
    assert [kernel.name for kernel in kernels] == AGGREGATE_KERNELS
    for kernel in kernels:
        assert_fits(kernel)
        assert gathers_in_vectors(kernel)


@pytest.mark.parametrize(
    ("gpu", "layer", "arithmetic"),
    [
        ("sm_80", "attention", "float32"),
        ("sm_90", "attention", "bfloat16"),
        slow("sm_75", "attention", "float16"),
        slow("sm_90", "odd-attention", "float16"),
    ],
)
def test_attention(gpu, layer, arithmetic):
    kernels = offline.compile_layer(gpu, layer, arithmetic)
    assert [kernel.name for kernel in kernels] == ATTENTION_KERNELS
    for kernel in kernels:
        assert_fits(kernel)
        assert gathers_in_vectors(kernel) == (layer == "attention")


@pytest.mark.parametrize("gpu", ["sm_75", slow("sm_70")])
def test_the_float16_convolution_does_not_spill_without_tensor_cores(gpu):
    for kernel in offline.compile_layer(gpu, "256", "float16"):
        assert_fits(kernel)


@pytest.mark.parametrize("layer", ["thin-offset-groups", "depthwise", "odd"])
def test_awkward_layers(layer):
    kernels = offline.compile_layer("sm_90", layer, "float16")
    assert [kernel.name for kernel in kernels] == CONV_KERNELS
    for kernel in kernels:
        assert_fits(kernel)
        assert gathers_in_vectors(kernel) == (layer != "odd")


def test_rocm():
    (forward, *_) = offline.compile_layer("gfx942", "64", "float16")
    assert "v_mfma" in forward.asm["amdgcn"]


@pytest.mark.slow
def test_attention_on_rocm():
    kernels = offline.compile_layer("gfx942", "attention", "float16")
    assert [kernel.name for kernel in kernels if kernel.asm["hsaco"]] == ATTENTION_KERNELS


@pytest.fixture
def keys(monkeypatch):
    """Each kernel and specialisation key that Triton would compile. It then compiles none.

    Our own cache is emptied at each launch, and its key must tell apart all that Triton's does.
    """
    found, ours = set(), {}

    class Forgetful(dict):
        def __setitem__(self, key, kernel):
            assert ours.setdefault(key, kernel.key) == kernel.key

    def warmup(kernel, *arguments, **options):
        seen = []
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda *, key, **_: seen.append(key) or True
        )
        real(kernel, *arguments, **options)
        found.add((kernel.__name__, *seen))
        return mock.MagicMock(key=seen)

    real = triton.JITFunction.warmup
    monkeypatch.setattr(triton.JITFunction, "warmup", warmup)
    with offline.compiling_for("sm_89"), mock.patch.object(launch, "compiled", Forgetful()):
        yield found


def test_a_launch_passes_what_tritons_own_would(monkeypatch):
    launches, start = [], launch.start

    def both_ways(kernel, grid, tensors, numbers, *constants):
        start(kernel, grid, tensors, numbers, *constants)
        options = {"num_warps": constants[-1].warps, **launch._OPTIONS}
        kernel[grid](*tensors, *numbers, *constants, **options)

    monkeypatch.setattr(triton.runtime.driver, "_active", offline.StandInDriver("sm_90"))
    monkeypatch.setattr(CompiledKernel, "_init_handles", lambda _: None)
    monkeypatch.setattr(CompiledKernel, "launch_metadata", lambda *_: None)
    monkeypatch.setattr(CompiledKernel, "run", lambda *arguments: launches.append(arguments))
    monkeypatch.setattr(launch, "compiled", {})
    monkeypatch.setattr(launch, "start", both_ways)
    offline.launch_all(offline.layer_call("attention", "bfloat16"))
    assert len(launches) == 4
    for ours, theirs in (launches[:2], launches[2:]):
        assert len(ours) == len(theirs)
        assert all(a is b or a == b for a, b in zip(ours, theirs))


@pytest.mark.parametrize("layer", [slow("64"), "attention"])
def test_the_deterministic_backward_adds_integers(layer):
    with deterministic_mode():
        *_, backward = offline.compile_layer("sm_80", layer, "float32")
    assert_fits(backward)
    assert re.search(r"(atom|red)\.global\S*\.add\.u64", backward.asm["ptx"])


def test_scalar_atomics_are_coalesced():
    for kernel in offline.compile_layer("sm_80", "256", "float16")[1:]:
        layout = re.search(r"tt.atomic_rmw.*?(#blocked\d*)", kernel.asm["ttgir"])[1]
        assert f"{layout} = #ttg.blocked<{{sizePerThread = [1, 1]" in kernel.asm["ttgir"]


def test_every_benchmark_layer_fills_a_large_gpu(monkeypatch):
    grids = []
    monkeypatch.setattr(launch, "start", lambda _, grid, *rest: grids.append(math.prod(grid)))
    for operator in ("conv", "aggregate", "attention"):
        for name, layer in (layers.MODELS[operator] | layers.OTHER.get(operator, {})).items():
            grids.clear()
            offline.launch_all(offline.without_values(operator, layer))
            assert min(grids) >= 132, name


def shifted(tensor, elements):
    """Like a slice of a larger tensor, whose alignment depends on the image's size."""
    return tensor.new_zeros(tensor.numel() + elements)[elements:].view(tensor.shape)


@pytest.mark.parametrize("layer", ["64", "thin-offset-groups", "aggregate"])
def test_only_a_new_layer_compiles_anew(keys, monkeypatch, layer):
    monkeypatch.setattr(conv, "_SCRATCH_BYTES", 1)
    for number, options in enumerate(
        [
            {"batch": 1, "size": 1},
            {"batch": 2, "size": 16},
            {"batch": 3, "size": (7, 1)},
            {"batch": 16, "size": (3, 5), "padding": 0},
            {"batch": 1, "size": (33, 48), "stride": (16, 2), "padding": 16, "dilation": (1, 16)},
        ]
    ):
        call = offline.layer_call(layer, "float16", **options)
        call = call.with_tensors([shifted(tensor, number) for tensor in call.tensors])
        offline.launch_all(call)
        offline.launch_all(call, wanted=[call.operator.names[number % 3]])
    expected = AGGREGATE_KERNELS if layer == "aggregate" else CONV_KERNELS
    assert sorted(name for name, _ in keys) == sorted(expected)
    offline.launch_all(offline.layer_call(layer, "float16", kernel=5))
    assert len(keys) == 2 * len(expected)


@pytest.mark.parametrize("zero_edge", [False, True])
def test_the_probe_runs_the_same_kernels_as_the_call(keys, zero_edge):
    call = random_conv(
        size=40, groups=2, bias=False, dtype=torch.bfloat16, offset_dtype=torch.float32
    )._replace(zero_edge=zero_edge)
    offline.launch_all(call)
    offline.launch_all(conv.TritonConv()._probe_call(call))
    assert len(keys) == len(CONV_KERNELS)


def test_attentions_probe_and_all_its_sizes_run_the_same_kernels(keys):
    for number, (batch, queries, side) in enumerate([(1, 1, 1), (2, 16, 4), (16, 3, 5)]):
        sizes = {"batch": batch, "queries": queries, "levels": [(side, side)] * 4}
        call = offline.layer_call("attention", "float16", **sizes)
        call = call.with_tensors([shifted(tensor, number) for tensor in call.tensors])
        offline.launch_all(call)
        offline.launch_all(call, wanted=("value", "locations", "weights")[number : number + 1])
    offline.launch_all(attention.BACKEND._probe_call(call))
    assert sorted(name for name, _ in keys) == sorted(ATTENTION_KERNELS)
