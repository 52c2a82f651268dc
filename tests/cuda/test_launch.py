"""Which compiled kernel a launch starts. Triton makes each choice, but compiles almost nothing."""

from types import SimpleNamespace

import pytest
import torch

from deform_compat.cuda import attention, conv, conv_plans, launch, requirements
from deform_compat.operators.calls import differentiable
from deform_compat.operators.conv.samples import random_conv

if problem := requirements.triton_problem():
    pytest.skip(problem, allow_module_level=True)
if requirements.is_interpreted():
    pytest.skip("TRITON_INTERPRET is set, so nothing compiles", allow_module_level=True)

import triton
from triton.compiler import CompiledKernel

from tests.cuda import offline
from tests.cuda.offline import AGGREGATE_KERNELS, ATTENTION_KERNELS, CONV_KERNELS, COPY_KERNELS
from tests.cuda.support import deterministic_mode

pytestmark = pytest.mark.each_triton


class StandInKernel:
    """What ``warmup`` gives in place of a compiled kernel."""

    def __init__(self, key, started):
        self.key = key
        self._started = started
        target = triton.runtime.driver.active.get_current_target()
        self.metadata = SimpleNamespace(target=target)

    def __getitem__(self, grid):
        return lambda *arguments: self._started.append(self.key)


@pytest.fixture(params=["sm_89", "gfx942"])
def keys(request, monkeypatch):
    """Each kernel and specialisation that was started. Each launch must start Triton's choice."""
    found = set()
    started = []
    real_warmup = triton.JITFunction.warmup
    real_start = launch.start

    def warmup(kernel, *arguments, **options):
        seen = []

        def instead_of_compiling(*, key, **details):
            seen.append(key)
            return True  # This tells Triton not to compile.

        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", instead_of_compiling)
        real_warmup(kernel, *arguments, **options)
        (specialisation,) = seen  # Triton skips the hook for a kernel that it remembers.
        return StandInKernel((kernel.__name__, specialisation), started)

    def start(planned, *operands):
        real_start(planned, *operands)
        arguments = planned.arguments(*operands)
        chosen = warmup(planned.kernel, *arguments, grid=planned.grid, **planned.compiler_options())
        assert started.pop() == chosen.key
        found.add(chosen.key)

    monkeypatch.setattr(triton.JITFunction, "warmup", warmup)
    monkeypatch.setattr(launch, "start", start)
    with offline.compiling_for(request.param):
        yield found


@pytest.mark.parametrize("layer", ["64", "aggregate", "attention"])
def test_a_tensor_of_over_2_gib_gets_the_kernel_that_triton_chooses(keys, layer):
    call = offline.layer_call(layer, "float16")
    offline.launch_all(call)
    for_small_tensors = len(keys)
    for name, tensor in zip(call.operator.names, call.tensors):
        offline.launch_all(call._replace(**{name: offline.in_large_storage(tensor)}))
    is_amd = triton.runtime.driver.active.get_current_target().backend == "hip"
    # Triton 3.5 does not look at the storage, but uses no buffer offsets by default.
    asks_the_size = is_amd and not triton.__version__.startswith("3.5.")
    assert (len(keys) > for_small_tensors) == asks_the_size


def test_every_offset_scale_runs_the_same_kernels(keys):
    for scale in (-1.0, 0.75, 0.0, 1.0, -2.0, 16.0, -(2.0**27)):
        offline.launch_all(offline.layer_call("aggregate", "float16", offset_scale=scale))
    assert sorted(name for name, _ in keys) == sorted(AGGREGATE_KERNELS)


@pytest.mark.parametrize("layer", ["64", "aggregate", "attention"])
def test_other_dtypes_and_modes_get_their_own_kernels(keys, monkeypatch, layer):
    def adds_kernels(call):
        before = len(keys)
        offline.launch_all(call)
        return len(keys) > before

    call = offline.layer_call(layer, "float16")
    assert adds_kernels(call)
    assert adds_kernels(offline.layer_call(layer, "float16", offset_dtype=torch.float32))
    with deterministic_mode():
        assert adds_kernels(call)
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    assert adds_kernels(call)


def test_a_launch_passes_what_tritons_own_would(monkeypatch):
    launches = []
    start = launch.start

    def both_ways(planned, *operands):
        start(planned, *operands)
        planned.kernel[planned.grid](*planned.arguments(*operands), **planned.compiler_options())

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
        assert all(our is their or our == their for our, their in zip(ours, theirs))


def shifted(tensor, elements):
    """Like a slice of a larger tensor, whose alignment depends on the image's size."""
    return tensor.new_zeros(tensor.numel() + elements)[elements:].view(tensor.shape)


@pytest.mark.parametrize("layer", ["64", "thin-offset-groups", "aggregate"])
def test_only_a_new_layer_compiles_anew(keys, monkeypatch, layer):
    monkeypatch.setattr(conv_plans, "_SCRATCH_BYTES", 1)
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
    copies = [] if layer == "aggregate" else COPY_KERNELS
    assert sorted(name for name, _ in keys) == sorted(expected + copies)
    offline.launch_all(offline.layer_call(layer, "float16", kernel=5))
    assert len(keys) == 2 * len(expected) + len(copies)


@pytest.mark.parametrize("zero_edge", [False, True])
def test_the_probe_runs_the_same_kernels_as_the_call(keys, zero_edge):
    call = random_conv(
        size=40, groups=2, bias=False, dtype=torch.bfloat16, offset_dtype=torch.float32
    )._replace(zero_edge=zero_edge)
    offline.launch_all(call)
    offline.launch_all(conv.TritonConv()._probe_call(call))
    assert len(keys) == len(CONV_KERNELS + COPY_KERNELS)


def test_attentions_probe_and_all_its_sizes_run_the_same_kernels(keys):
    for number, (batch, queries, side) in enumerate([(1, 1, 1), (2, 16, 4), (16, 3, 5)]):
        sizes = {"batch": batch, "queries": queries, "levels": [(side, side)] * 4}
        call = offline.layer_call("attention", "float16", **sizes)
        call = call.with_tensors([shifted(tensor, number) for tensor in call.tensors])
        offline.launch_all(call)
        offline.launch_all(call, wanted=[differentiable(call)[number]])
    offline.launch_all(attention.BACKEND._probe_call(call))
    assert sorted(name for name, _ in keys) == sorted(ATTENTION_KERNELS)
