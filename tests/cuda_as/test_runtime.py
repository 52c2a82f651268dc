"""``torch.cuda``'s functions are the target's own, or harmless."""

from unittest import mock

import pytest
import torch
from torch import nn

import deform_compat
from deform_compat.cuda_as import stand_ins
from tests.cuda_as.helpers import assert_on, without_a_gpu

on_the_npu = pytest.mark.stand_in("npu")


def test_a_prefetcher_with_streams_runs(target):
    stream = torch.cuda.Stream(priority=-1)
    with torch.cuda.device(0), torch.cuda.stream(stream):
        batch = torch.ones(2).cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    batch.record_stream(torch.cuda.current_stream())
    torch.cuda.default_stream().wait_event(stream.record_event())
    with torch.cuda.device_of(batch), torch.cuda.nvtx.range("step"), stream:
        torch.cuda.synchronize(batch.device)
    stream.synchronize()
    assert stream.query()
    assert isinstance(stream, torch.cuda.Stream)
    assert isinstance(stream.record_event(), torch.cuda.Event)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert not torch.cuda.is_current_stream_capturing()
    assert_on(target, batch, [1, 1])


def test_events_keep_time(target, monkeypatch):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    monkeypatch.setattr(stand_ins, "perf_counter", iter([10.0, 10.25]).__next__)
    start.record()
    with pytest.raises(RuntimeError, match="must be recorded"):
        start.elapsed_time(end)
    end.record(torch.cuda.current_stream())
    end.synchronize()
    assert start.elapsed_time(end) == 250


def test_the_current_device_is_remembered(target):
    torch.cuda.set_device("cuda:1")
    assert torch.cuda.current_device() == (0 if target == "npu" else 1)  # The emulator has its own.
    assert_on(target, torch.ones(1).to("cuda:1"), [1])
    deform_compat.unpatch()
    deform_compat.patch(cuda_as=target)
    assert torch.cuda.current_device() == 0


def test_a_log_of_the_device_and_its_memory_can_be_written(target):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated(0) == torch.cuda.memory_reserved() == 0
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
    assert target in torch.cuda.memory_summary()
    free, total = torch.cuda.mem_get_info()
    assert 0 < free <= total == torch.cuda.get_device_properties(0).total_memory
    assert isinstance(torch.cuda.get_device_name(0), str)
    assert torch.cuda.get_device_capability() < (7, 0)  # No script must choose a GPU's kernels.


@without_a_gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_switches_itself_off(target, dtype):
    layer = nn.Linear(2, 1, bias=False).cuda()
    before = layer.weight.detach().cpu().clone()
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    scaler = torch.cuda.amp.GradScaler()
    with torch.cuda.amp.autocast(dtype=dtype), torch.autocast("cuda", dtype):
        loss = layer(torch.ones(1, 2).cuda()).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.state_dict()["scale"] == 1
    assert loss.dtype == torch.float32
    torch.testing.assert_close(layer.weight.detach().cpu(), before - 1)


def draw():
    return torch.rand(3, device="cuda").cpu().tolist()


@pytest.mark.parametrize("seed", ["manual_seed", "manual_seed_all"])
def test_a_seed_repeats_the_numbers(target, seed):
    if target == "npu" and seed == "manual_seed_all":
        pytest.skip("the emulator has its own, which does nothing")
    getattr(torch.cuda, seed)(5)
    first = draw()
    assert draw() != first
    assert torch.cuda.initial_seed() == 5
    getattr(torch.cuda, seed)(5)
    assert draw() == first


def test_a_saved_random_state_repeats_the_numbers(target):
    states = torch.cuda.get_rng_state_all()
    state = torch.cuda.get_rng_state()
    first = draw()
    torch.cuda.set_rng_state(state)
    assert draw() == first
    torch.cuda.set_rng_state_all(states)
    torch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8))  # A GPU's is of this size.
    assert draw() == first


def test_a_fork_of_the_numbers_may_list_gpus(target):
    with torch.random.fork_rng(devices=[0]):
        first = draw()
    assert draw() == first


@pytest.fixture
def npu(monkeypatch):
    """Gives the emulator the functions that torch_npu has, as mocks, and four devices."""
    own = mock.Mock()
    own.device_count.return_value = 4
    for name in (
        "set_device",
        "synchronize",
        "Stream",
        "Event",
        "memory_allocated",
        "device_count",
    ):
        monkeypatch.setattr(torch.npu, name, getattr(own, name), raising=False)
    return own


@on_the_npu
def test_the_targets_own_functions_get_its_devices(npu):
    deform_compat.patch(cuda_as="npu")
    assert torch.cuda.device_count() == 4
    npu.reset_mock()
    torch.cuda.set_device(2)
    torch.cuda.synchronize()
    assert torch.cuda.Stream("cuda:3", priority=-1) is npu.Stream.return_value
    assert torch.cuda.Event(enable_timing=True) is npu.Event.return_value
    assert torch.cuda.memory_allocated(device="cuda") is npu.memory_allocated.return_value
    assert npu.mock_calls == [
        mock.call.set_device(torch.device("npu:2")),
        mock.call.synchronize(),
        mock.call.Stream(torch.device("npu:3"), -1),
        mock.call.Event(True),
        mock.call.memory_allocated(torch.device("npu")),
    ]


@on_the_npu
def test_a_device_that_is_named_with_its_index_gets_everything(npu):
    deform_compat.patch(cuda_as="npu:1")
    assert torch.cuda.device_count() == 1
    npu.set_device.assert_called_once_with(torch.device("npu:1"))
    torch.cuda.synchronize()
    torch.cuda.synchronize(0)
    assert npu.synchronize.mock_calls == [mock.call(torch.device("npu:1"))] * 2


@on_the_npu
def test_a_lone_device_is_given_no_device_argument(monkeypatch):
    """Apple's module is like that."""
    calls = []
    monkeypatch.setattr(torch.npu, "synchronize", lambda: calls.append("synchronize"))
    deform_compat.patch(cuda_as="npu")
    torch.cuda.synchronize(0)
    assert calls == ["synchronize"]
