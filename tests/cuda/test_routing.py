"""Routes for fake CUDA tensors, with stand-ins for the GPU, for Triton and for the probe."""

import functools
import sys
import types
from contextlib import contextmanager

import pytest
import torch
import torchvision
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

import deform_compat
from deform_compat.core import old_torch
from deform_compat.core.device import Device, device_named
from deform_compat.cuda import backend, conv, launch, requirements
from deform_compat.cuda.tiling import LIMITS
from deform_compat.cuda.window import output_pixels
from deform_compat.dispatch import routing
from deform_compat.native import torchvision_op
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.calls import converted
from deform_compat.operators.conv.samples import random_conv
from tests.cuda.support import deterministic_mode, needs_triton
from tests.support.calls import run
from tests.support.forgetting import forget_probes
from tests.support.processes import run_code

_real_triton_problem = requirements.triton_problem.__wrapped__
_real_probe = backend.probe


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """A stand-in for a machine with a good GPU, Triton and torchvision. Tests take things away."""
    machine = types.SimpleNamespace(capability=(9, 0), torchvision_has_cuda=True, probed=[])
    has_kernel = torchvision_op.has_kernel

    def stand_in_has_kernel(operator, key):
        return machine.torchvision_has_cuda if key.endswith("CUDA") else has_kernel(operator, key)

    def stand_in_probe(backend, device, key, **details):
        machine.probed.append(key)
        return []

    cuda = types.SimpleNamespace(
        is_available=lambda: True, get_device_capability=lambda _: machine.capability
    )
    stand_in_torch = types.SimpleNamespace(
        cuda=cuda, version=torch.version, float64=torch.float64, bfloat16=torch.bfloat16
    )
    monkeypatch.setattr(requirements, "torch", stand_in_torch)
    monkeypatch.setattr(requirements, "triton_problem", lambda: None)
    monkeypatch.setattr(requirements, "is_interpreted", lambda: False)
    monkeypatch.setattr(requirements, "_gpu_problem", requirements._gpu_problem.__wrapped__)
    monkeypatch.setattr(requirements, "capability", requirements.capability.__wrapped__)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torchvision_op, "has_kernel", stand_in_has_kernel)
    monkeypatch.setattr(backend, "probe", stand_in_probe)
    monkeypatch.setattr("deform_compat.grid_sample.base.probe_samples", lambda *_: [])
    forget_probes()
    yield machine
    forget_probes()


def fake(random_call=random_conv, **options):
    call = random_call(**options)
    mode = FakeTensorMode()
    device = torch.device("cuda", 0)
    return converted(call, lambda tensor: FakeTensor(mode, tensor.to("meta"), device))


def route(call):
    return routing.choose(call, forced=None)


@pytest.mark.parametrize(
    ("dtype", "fast", "expected"),
    [
        (torch.float32, False, "native"),
        (torch.float32, True, "native"),
        (torch.float64, True, "native"),
        (torch.float16, False, "triton"),
        (torch.float16, True, "triton"),
        (torch.bfloat16, False, "triton"),
    ],
)
def test_beside_a_torchvision_with_cuda(dtype, fast, expected):
    deform_compat.patch(fast=fast)
    assert run(fake(dtype=dtype), deform_compat.explain).backend == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
def test_a_torchvision_with_no_cuda_kernel(machine, dtype):
    machine.torchvision_has_cuda = False
    found = run(fake(dtype=dtype), deform_compat.explain)
    assert found.backend == ("portable" if dtype == torch.float64 else "triton")
    assert routing.reasons("native", fake(dtype=dtype)) == [
        "this torchvision has no kernel for cuda"
    ]


@pytest.mark.parametrize("random_call", [random_conv, random_aggregate, random_attention])
@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (None, "Triton is not installed"),
        (types.SimpleNamespace(__version__="2.1.0"), "or later, found 2.1.0"),
        (types.SimpleNamespace(), "Triton does not load (AttributeError"),
    ],
    ids=["absent", "old", "broken"],
)
def test_without_a_usable_triton(machine, monkeypatch, random_call, module, reason):
    machine.torchvision_has_cuda = False
    call = fake(random_call)
    assert route(call).backend == "triton"
    monkeypatch.setattr(requirements, "triton_problem", _real_triton_problem)
    monkeypatch.setitem(sys.modules, "triton", module)
    assert route(call).backend == ("portable" if random_call is random_conv else "grid_sample")
    assert reason in route(call).declined["triton"][0]


def test_triton_loads_only_for_a_call_that_could_use_it():
    run_code(
        """
        import sys
        from deform_compat.operators.aggregate.samples import random_aggregate
        from deform_compat.operators.conv.samples import random_conv
        from deform_compat.dispatch.routing import load_backend

        loaded_by_torch = "triton" in sys.modules  # torch's compiler imports it
        for call in (random_conv(), random_aggregate()):
            assert "needs CUDA tensors" in load_backend(call.operator, "triton").reasons(call)[0]
        assert ("triton" in sys.modules) == loaded_by_torch
        assert "deform_compat.cuda.kernels" not in sys.modules
        """,
        env={"TRITON_INTERPRET": ""},
    )


def test_cpu_tensors_when_the_variable_came_too_late(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "before Triton is imported" in routing.reasons("triton", random_conv())[0]


@pytest.mark.parametrize("random_call", [random_conv, random_aggregate, random_attention])
@pytest.mark.parametrize("warn_only", [False, True])
def test_deterministic_training_stays_on_triton_with_a_probe_of_its_own(
    machine, random_call, warn_only
):
    call = fake(random_call, dtype=torch.bfloat16)
    with deterministic_mode(warn_only):
        assert route(call).backend == "triton"
        training = route(call._replace(training=True))
    assert training.backend == "triton"
    assert [key.repeatable for key in machine.probed] == [False, True]


def test_a_remembered_route_is_not_taken_under_other_conditions(monkeypatch):
    device = device_named("cuda")
    like = fake().input
    seen = {device.conditions(like)}
    # The faults go first, since a capture is one of them for torchvision before 0.29.
    for name in ("torchvision_faults", "is_capturing_launches", "reduces_matmul"):
        monkeypatch.setattr(device, name, lambda *_: True)
        seen.add(device.conditions(like))
    assert len(seen) == 4


@contextmanager
def cuda_autocast():
    """``torch.autocast`` switches itself off where there is no GPU."""
    enable = torch.set_autocast_enabled
    if torch.__version__ >= "2.4":
        enable = functools.partial(enable, "cuda")
    enable(True)
    try:
        yield
    finally:
        enable(False)


@pytest.mark.parametrize(
    ("fast", "torchvision_has_cuda", "expected", "dtype"),
    [
        (False, True, "native", None),
        (False, False, "triton", torch.float32),
        (True, True, "triton", torch.float16),
    ],
)
@pytest.mark.skipif(torch.__version__ < "2.2", reason="casting a fake tensor starts CUDA")
def test_autocast(machine, fast, torchvision_has_cuda, expected, dtype):
    machine.torchvision_has_cuda = torchvision_has_cuda
    deform_compat.patch(fast=fast)
    call = fake(dtype=torch.float16)
    call = call._replace(weight=call.weight.float(), bias=call.bias.float())
    with cuda_autocast():
        assert run(call, deform_compat.explain).backend == expected
    assert [set(key.dtypes) for key in machine.probed] == ([{dtype}] if dtype else [])


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [
        ((6, 1), torch.float32, "grid_sample"),
        ((7, 5), torch.float16, "triton"),
        ((7, 5), torch.bfloat16, "grid_sample"),
    ],
)
def test_old_gpus(machine, capability, dtype, expected):
    machine.capability = capability
    assert route(fake(random_aggregate, dtype=dtype)).backend == expected


@pytest.mark.parametrize(
    ("capability", "torchvision_has_cuda", "expected"),
    [
        ((7, 0), True, "native"),
        ((7, 5), True, "native"),
        ((7, 5), False, "triton"),
        ((8, 0), True, "triton"),
    ],
)
def test_the_first_choice_for_a_fast_float16_layer(
    machine, capability, torchvision_has_cuda, expected
):
    machine.capability = capability
    machine.torchvision_has_cuda = torchvision_has_cuda
    assert route(fake(dtype=torch.float16)._replace(fast=True)).backend == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_without_triton_half_types_go_to_torchvisions_float32_kernel(monkeypatch, dtype):
    monkeypatch.setattr(requirements, "triton_problem", lambda: "Triton is not installed")
    assert route(fake(dtype=dtype)._replace(fast=True)).backend == "native"


def test_tf32_follows_torchs_setting_except_on_rocm(monkeypatch):
    call = fake()
    implementation = conv.TritonConv()
    assert implementation.layer(call).arithmetic == "ieee"
    torch.set_float32_matmul_precision("high")
    try:
        assert implementation.layer(call).arithmetic == "tf32"
        monkeypatch.setattr(torch.version, "hip", "6.4")
        assert implementation.layer(call).arithmetic == "ieee"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_too_many_pixels():
    call = fake(random_aggregate, batch=1)
    vast = call._replace(input=call.input.expand(2**25, -1, -1, -1))
    assert route(vast).declined["triton"] == ["it counts pixels only up to 2**30"]
    call = fake(random_attention, batch=1, queries=1)
    vast = call._replace(locations=call.locations.expand(-1, 2**30, -1, -1, -1))
    assert route(vast).declined["triton"] == ["it counts pixels only up to 2**30"]


@pytest.fixture
def real_probe_on_cpu(monkeypatch):
    monkeypatch.setattr(backend, "probe", _real_probe)
    monkeypatch.setattr(backend, "unmet_requirements", lambda *_: [])


@needs_triton
@pytest.mark.usefixtures("real_probe_on_cpu")
def test_a_failure_to_compile_is_a_reason_and_one_warning(monkeypatch):
    def stand_in_launch(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(launch, "start", stand_in_launch)
    with pytest.warns(RuntimeWarning, match="C compiler") as warned:
        found = [routing.reasons("triton", random_conv(in_channels=count)) for count in (8, 8, 4)]
    assert len(warned) == 1
    assert all("Failed to find C compiler" in reasons[0] for reasons in found)


@pytest.mark.usefixtures("real_probe_on_cpu")
def test_a_first_call_during_graph_capture_is_declined_for_now(monkeypatch):
    monkeypatch.setattr(backend.TritonBackend, "_probe_call", lambda *_: pytest.fail("it probed"))
    with monkeypatch.context() as capturing:
        capturing.setattr(Device, "is_capturing_launches", lambda _: True)
        assert "during graph capture" in routing.reasons("triton", random_conv())[0]
    with pytest.raises(pytest.fail.Exception, match="it probed"):
        routing.reasons("triton", random_conv())


@pytest.mark.parametrize(
    ("version", "stream", "capturing", "expected"),
    [
        ("0.28.1+cu130", "default", False, "native"),
        ("0.28.1+cu130", "side", False, "triton"),
        ("0.16.2", "default", True, "triton"),
        ("0.29.0", "side", True, "native"),
    ],
)
def test_an_old_torchvision_gets_only_the_default_stream(
    monkeypatch, version, stream, capturing, expected
):
    monkeypatch.setattr(torchvision, "__version__", version)
    monkeypatch.setattr(
        old_torch, "torchvision_ignores_streams", old_torch.torchvision_ignores_streams.__wrapped__
    )
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: "default")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    assert route(fake()).backend == expected


def test_the_probe_reaches_a_second_tile_of_pixels():
    longest = max(limits.pixels for table in LIMITS.values() for limits in table.values())
    assert output_pixels(conv.BACKEND.tiny_call(random_conv())) > longest
