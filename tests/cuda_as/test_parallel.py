"""nccl, the two data-parallel wrappers and synchronised batch norm."""

import copy
import sys
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel, _functions

import deform_compat
from deform_compat.cuda_as import parallel
from tests.cuda_as import training_job
from tests.cuda_as.helpers import assert_on
from tests.dormant.distributed_job import Network, image
from tests.support.processes import LOOPBACK, run_python, under_torchrun

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not distributed.is_available(),
    reason="it needs torch.distributed and Linux's name for the loopback interface",
)


@pytest.fixture
def join(monkeypatch):
    """Makes this process the only rank of a job."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def join(*arguments, **options):
        store = distributed.HashStore()
        distributed.init_process_group(*arguments, store=store, rank=0, world_size=1, **options)

    yield join
    if distributed.is_initialized():
        distributed.destroy_process_group()


@pytest.mark.parametrize("backend", ["nccl", "NCCL", "cpu:gloo,cuda:nccl", None])
def test_collectives_work_on_the_target(target, join, backend):
    join(backend=backend)
    assert distributed.get_backend() == "gloo"
    value = torch.full((2,), 3.0).cuda()
    gathered = [torch.zeros(2).cuda()]
    distributed.all_reduce(value, group=distributed.new_group([0], backend="nccl"))
    distributed.broadcast(value, 0)
    distributed.all_gather(gathered, value, async_op=True).wait()
    distributed.barrier(device_ids=[0])
    assert_on(target, gathered[0], [3, 3])


@pytest.mark.skipif(torch.__version__ < "2.3", reason="a group cannot yet be bound to a device")
def test_a_group_may_be_bound_to_a_gpu(target, join):
    join("nccl", device_id=torch.device("cuda:0"))
    assert distributed.get_world_size() == 1


def trained(model, place):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(0)
    for _ in range(2):
        optimizer.zero_grad()
        (model(place(torch.rand(4, 2, 3, 3))) - 1).square().mean().backward()
        optimizer.step()
    return [value.cpu() for value in model.state_dict().values()]


def left_to_the_wrapper(batch):
    return batch


def test_one_rank_trains_as_a_plain_model_does(target, join):
    join("nccl")
    plain = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).cuda()
    model = DistributedDataParallel(model, device_ids=[0], output_device=0)
    assert model.device_ids == [0]  # Without them, mmcv's subclass does not unpack a batch.
    assert list(model.state_dict()) == [f"module.{name}" for name in plain.state_dict()]
    expected = trained(plain.to(target), lambda batch: batch.to(target))
    torch.testing.assert_close(trained(model, left_to_the_wrapper), expected)
    assert {parameter.device.type for parameter in model.parameters()} == {target}


def test_the_input_is_copied_as_it_is_moved(target, join):
    join("nccl")
    model = DistributedDataParallel(nn.Sequential(nn.ReLU(True), nn.PReLU()).cuda(), device_ids=[0])
    batch = -torch.ones(2)
    assert_on(target, model(batch), [0, 0])
    assert batch.tolist() == [-1, -1]


@pytest.mark.parametrize("device_ids", [None, [0], [0, 1], ["cuda:0"]], ids=str)
def test_data_parallel_moves_the_module_and_its_input(target, device_ids):
    plain = nn.Conv2d(2, 3, 1)
    model = nn.DataParallel(copy.deepcopy(plain), device_ids)
    torch.testing.assert_close(trained(model, left_to_the_wrapper), trained(plain, torch.clone))
    assert model.module.weight.device.type == target


class Unpacking(nn.DataParallel):
    """As mmcv's wrappers do, it unpacks its batch as it scatters, on a stream for the copies."""

    def scatter(self, inputs, kwargs, device_ids):
        (batch,) = inputs
        with torch.cuda.stream(_functions._get_stream(device_ids[0])):
            return super().scatter((batch["images"],), kwargs, device_ids)


def test_a_subclass_scatters_as_it_would_on_one_gpu(target):
    model = Unpacking(nn.Flatten(0), device_ids=[0])
    assert_on(target, model({"images": torch.ones(2, 1)}), [1, 1])


def test_a_data_parallel_from_before_the_patch_follows_it(target):
    deform_compat.unpatch()
    model = nn.DataParallel(nn.Identity())
    deform_compat.patch(cuda_as=target)
    assert_on(target, model(torch.ones(1)), [1])


@pytest.mark.stand_in("npu")
def test_an_accelerator_with_a_back_end_of_its_own_gets_it(monkeypatch):
    """The emulator has none, so this looks at what torch would be given."""
    monkeypatch.setitem(distributed.Backend.default_device_backend_map, "npu", "hccl")
    deform_compat.patch(cuda_as="npu")
    npu = torch.device("npu")

    def init_process_group(backend=None, device_id=None):
        return backend, device_id

    assert parallel.init_process_group(init_process_group, "nccl", 0) == ("hccl", npu)
    assert parallel.make_group(init_process_group, "cuda:nccl") == ("cpu:gloo,npu:hccl", None)

    original = mock.Mock()
    norm = nn.SyncBatchNorm(2).cuda()
    parallel.distribute(original, "the wrapper", norm, [0], "cuda:0")
    original.assert_called_once_with("the wrapper", norm, [npu], npu)
    parallel.collective(original, norm.running_mean)
    assert original.call_args.args[0] is norm.running_mean


def two_ranks(target, folder):
    run_python(
        *("-m", "deform_compat", "run", f"--settings=backend=portable,cuda_as={target}"),
        *under_torchrun(2),
        training_job.__file__,
        folder,
        env=LOOPBACK,
    )
    return [torch.load(folder / f"rank{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.mark.slow
def test_two_ranks_train_under_torchrun_and_refuse_a_shared_norm(tmp_path):
    stock = Network()
    stock(torch.stack([image(rank) for rank in range(2)])).backward()
    for results in two_ranks("cpu", tmp_path):
        assert (results["total"], results["calls"]) == (3, {"portable": 1})
        torch.testing.assert_close(results["gradients"], [one.grad for one in stock.parameters()])
        assert "cannot synchronise a SyncBatchNorm over 2 ranks on cpu" in results["norm"]
        assert results["norm in evaluation"] is None


@pytest.mark.slow
def test_two_ranks_on_a_device_with_no_back_end_share_values_but_refuse_to_train(tmp_path):
    for results in two_ranks("lazy", tmp_path):
        assert (results["total"], results["device"]) == (3, "lazy")
        assert "no distributed back end for lazy" in results["training"]
        assert "over 2 ranks on lazy" in results["norm"]
