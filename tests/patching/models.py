"""A small model of ordinary torchvision code, by each form that programs use."""

import pytest
import torch
import torchvision
from torch import nn

from tests.support.ways import early_name


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.predictor = nn.Conv2d(4, 27, 3, padding=1)
            self.layer = torchvision.ops.DeformConv2d(4, 6, 3, padding=1)

    def forward(self, input):
        offset, mask = self.predictor(input).split([18, 9], dim=1)
        return self.convolve(input, offset, mask)

    def convolve(self, input, offset, mask):
        return self.layer(input, offset, mask)


class EarlyNameNet(Net):
    def convolve(self, input, offset, mask):
        weight, bias = self.layer.weight, self.layer.bias
        return early_name(input, offset, weight, bias, padding=(1, 1), mask=mask)


each_net = pytest.mark.parametrize("make", [Net, EarlyNameNet])
needs_meta_kernel = pytest.mark.skipif(
    torch.__version__ < "2.2", reason="this torchvision cannot be captured whole, patched or not"
)


def image(batch=2, height=6, width=7):
    return torch.rand(batch, 4, height, width, generator=torch.Generator().manual_seed(0))


def step(model, input, function=None):
    """The output, and the gradient of each parameter."""
    output = model(input) if function is None else function(input)
    loss = output.float().square().sum()
    return output.detach(), torch.autograd.grad(loss, list(model.parameters()))
