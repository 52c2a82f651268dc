import pytest
import torch
import torchvision
from torch import nn

import deform_compat
from tests.support.calls import ran_on

STEPS = 40


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.predict = nn.Conv2d(inputs, 27, 3, stride, 1)
        self.conv = torchvision.ops.DeformConv2d(inputs, outputs, 3, stride, 1)

    def forward(self, x):
        offset, mask = self.predict(x).split([18, 9], dim=1)
        return torch.tanh(self.conv(x, offset, mask.sigmoid()))


def loss_curve(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(Block(2, 16, 1), Block(16, 4, 2)).to(dtype)
    images = torch.randn(8, 2, 10, 10, dtype=dtype)
    target = images.roll((1, -1), (2, 3))[..., ::2, ::2].repeat(1, 2, 1, 1).tanh()
    # At 0.5, torchvision itself strays by 1e-3 when its input changes in the last bit.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.8)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(images), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-4), (torch.float64, 1e-10)])
def test_a_network_trains_along_the_unpatched_loss_curve(backend, dtype, rounding):
    expected = loss_curve(dtype)
    assert expected[-1] < expected[0] / 2
    with deform_compat.patched(backend=backend), ran_on(backend, 2 * STEPS):
        torch.testing.assert_close(loss_curve(dtype), expected, rtol=rounding, atol=0)
