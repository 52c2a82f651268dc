"""The kernels, compiled ahead of time for GPUs that need not be present."""

import math
import re

import pytest

from deform_compat.cli.benchmarking import layers
from deform_compat.cuda import launch, requirements
from deform_compat.dispatch.routing import load_backend

if problem := requirements.triton_problem():
    pytest.skip(problem, allow_module_level=True)
if requirements.is_interpreted():
    pytest.skip("TRITON_INTERPRET is set, so nothing compiles", allow_module_level=True)

from tests.cuda import offline
from tests.cuda.offline import AGGREGATE_KERNELS, ATTENTION_KERNELS, CONV_KERNELS
from tests.cuda.support import deterministic_mode
from tests.support.processes import slow

H100_MULTIPROCESSORS = 132


def assert_fits(kernel):
    used = offline.resources(kernel)
    # Every NVIDIA GPU of these generations gives a block so much shared memory.
    most_kib = 64 if kernel.metadata.target.arch >= 80 else 48
    assert used.shared_bytes <= most_kib * 1024, kernel.name
    assert used.spilled_bytes <= 64, kernel.name  # A few words come and go with ptxas's version.


def gathers_in_vectors(kernel):
    return len(re.findall(r"ld\.global\.v[24]\.b32", kernel.asm["ptx"])) >= 4


@pytest.mark.parametrize(
    ("gpu", "arithmetic"),
    [
        ("sm_80", "float16"),
        ("sm_90", "bfloat16"),
        slow("sm_80", "tf32"),
        slow("sm_90", "float32"),
        slow("sm_80", "bfloat16"),
        slow("sm_80", "float32"),
        slow("sm_90", "float16"),
        slow("sm_90", "tf32"),
    ],
)
def test_the_convolution(gpu, arithmetic):
    kernels = offline.compile_layer(gpu, "256", arithmetic)
    assert [kernel.name for kernel in kernels] == CONV_KERNELS
    operand = {"float16": "f16", "bfloat16": "bf16", "tf32": "tf32"}.get(arithmetic)
    for kernel in kernels:
        assert_fits(kernel)
        assert gathers_in_vectors(kernel)
        matrix_types = re.findall(r"mma\.\S*\.f32\.(\w+)\.", kernel.asm["ptx"])
        assert set(matrix_types) == ({operand} if operand else set())


@pytest.mark.parametrize("gpu", [slow("sm_80"), "sm_90"])
@pytest.mark.parametrize("arithmetic", ["float16", slow("bfloat16"), "float32"])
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


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("arithmetic", ["float16", "float32"])
@pytest.mark.parametrize("layer", ["volume", "thin-volume", "wide-volume"])
def test_volumes(gpu, layer, arithmetic):
    kernels = offline.compile_layer(gpu, layer, arithmetic)
    assert [kernel.name for kernel in kernels] == CONV_KERNELS
    for kernel in kernels:
        assert_fits(kernel)
        assert gathers_in_vectors(kernel)


@pytest.mark.slow
def test_a_bundle_with_two_tiles_of_outputs_on_sm_100():
    """Its backward carries a total through a loop, which this GPU keeps in tensor memory."""
    kernels = offline.compile_layer("sm_100", "depthwise", "tf32", out_channels=256)
    assert [kernel.name for kernel in kernels] == CONV_KERNELS
    assert offline.resources(kernels[-1]).matrix_instruction == "tcgen05"


def test_rocm():
    kernels = {kernel.name: kernel for kernel in offline.compile_layer("gfx942", "64", "float16")}
    assert "v_mfma" in kernels["conv_forward"].asm["amdgcn"]


def test_rocm_uses_32_bit_buffer_offsets_only_within_2_gib():
    call = offline.layer_call("aggregate", "float16")
    large = call.with_tensors([offline.in_large_storage(tensor) for tensor in call.tensors])
    with offline.compiling_for("gfx942") as compiled:
        backend = load_backend(call.operator, "triton")
        backend.forward(call)
        backend.forward(large)
    small_kernel, large_kernel = (kernel.asm["amdgcn"] for kernel in compiled)
    assert "buffer_load" not in large_kernel
    assert "global_load" in large_kernel
    assert ("buffer_load" in small_kernel) == (small_kernel != large_kernel)


@pytest.mark.slow
def test_attention_on_rocm():
    kernels = offline.compile_layer("gfx942", "attention", "float16")
    assert [kernel.name for kernel in kernels if kernel.asm["hsaco"]] == ATTENTION_KERNELS


@pytest.mark.parametrize("layer", [slow("64"), "attention"])
def test_the_deterministic_backward_adds_integers(layer):
    with deterministic_mode():
        *_, backward = offline.compile_layer("sm_80", layer, "float32")
    assert_fits(backward)
    assert re.search(r"(atom|red)\.global\S*\.add\.u64", backward.asm["ptx"])


def test_scalar_atomics_are_coalesced():
    kernels = {kernel.name: kernel for kernel in offline.compile_layer("sm_80", "256", "float16")}
    for kernel in (kernels["conv_weight_gradient"], kernels["conv_backward"]):
        layout = re.search(r"tt.atomic_rmw.*?(#blocked\d*)", kernel.asm["ttgir"])[1]
        assert f"{layout} = #ttg.blocked<{{sizePerThread = [1, 1]" in kernel.asm["ttgir"]


def test_every_benchmark_layer_fills_a_large_gpu(monkeypatch):
    programs = {}

    def start(planned, *operands):
        if planned.kernel.__name__ not in offline.COPY_KERNELS:
            programs[planned.kernel.__name__] = math.prod(planned.grid)

    monkeypatch.setattr(launch, "start", start)
    for operator in ("conv", "aggregate", "attention"):
        for name, layer in (layers.MODELS[operator] | layers.OTHER.get(operator, {})).items():
            programs.clear()
            offline.launch_all(offline.without_values(operator, layer))
            if operator == "conv":  # Half a GPU is quicker than a sum of parts.
                assert programs.pop("conv_forward") >= H100_MULTIPROCESSORS // 2, name
            assert min(programs.values()) >= H100_MULTIPROCESSORS, name
