"""A user's training job for torchrun. It never imports deform_compat."""

import sys

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import ops


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.offsets = nn.Conv2d(2, 18, 3, padding=1, dtype=torch.float64)
        self.layer = ops.DeformConv2d(2, 3, 3, padding=1).double()

    def forward(self, images):
        return self.layer(images, self.offsets(images)).square().mean()


def image(index):
    return torch.randn(2, 6, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(index))


def routed_calls():
    return sys.modules["deform_compat"].stats()


class Images(Dataset):
    def __getitem__(self, index):
        """Reports how this worker ran a deformable convolution of its own."""
        Network()(image(index)[None])
        return image(index), routed_calls()


def main(folder):
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    loader = DataLoader(
        Images(), batch_size=None, sampler=[rank], num_workers=1, multiprocessing_context="spawn"
    )
    ((sample, in_worker),) = loader
    network = nn.parallel.DistributedDataParallel(Network())
    network(sample[None]).backward()
    gradients = [parameter.grad for parameter in network.parameters()]
    torch.save((gradients, routed_calls(), in_worker), f"{folder}/rank{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
