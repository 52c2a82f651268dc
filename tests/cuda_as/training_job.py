"""A user's training job for GPUs, under torchrun. It never imports deform_compat."""

import os
import sys

import torch
from torch import distributed, nn

from tests.dormant.distributed_job import Network, image


def refusal_of(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)
    return None


def main(folder):
    rank = int(os.environ["LOCAL_RANK"])
    assert rank < torch.cuda.device_count()
    torch.cuda.set_device(rank)
    distributed.init_process_group("nccl")
    total = torch.tensor([rank + 1.0], device=f"cuda:{rank}")
    distributed.all_reduce(total, group=distributed.new_group([0, 1], backend="nccl"))
    distributed.barrier(device_ids=[rank])
    results = {"total": total.item(), "device": total.device.type}

    def train():
        network = nn.parallel.DistributedDataParallel(Network().cuda(), device_ids=[rank])
        network(image(rank)[None].cuda()).backward()
        results["gradients"] = [parameter.grad.cpu() for parameter in network.parameters()]

    norm = nn.SyncBatchNorm(2).cuda()
    results["training"] = refusal_of(train)
    results["norm"] = refusal_of(lambda: norm(torch.rand(3, 2).cuda()))
    results["norm in evaluation"] = refusal_of(lambda: norm.eval()(torch.rand(3, 2).cuda()))
    results["calls"] = sys.modules["deform_compat"].stats()
    torch.save(results, f"{folder}/rank{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
