"""Small models train along the reference's loss curve, on each back end that runs here."""

import functools

import pytest
import torch
from torch import nn

import deform_compat
from tests.support.calls import ran_on
from tests.support.faults import FAULTS
from tests.support.networks import AttentionBlock, ConvBlock

STEPS = 30
ROUNDING = {torch.float32: 1e-4, torch.float64: 1e-10}
PAIRS = [(ConvBlock, name) for name in ("native", "cpu", "portable")]
PAIRS += [(AttentionBlock, name) for name in ("cpu", "grid_sample", "portable")]


def loss_curve(block, backend, dtype):
    torch.manual_seed(0)
    model, images = (
        nn.Sequential(block(4), block(4)).to(dtype),
        torch.randn(4, 4, 7, 8, dtype=dtype),
    )
    target = images.roll(1, 3).tanh() / 2 + 0.3
    # At 0.5, torchvision itself strays by 1e-3 when its input changes in the last bit.
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.8), []
    with deform_compat.patched(backend=backend), ran_on(backend, 2 * STEPS):
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(images), target)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    return torch.stack(losses)


expected_curve = functools.cache(lambda block, dtype: loss_curve(block, "reference", dtype))


def assert_follows(block, backend, dtype):
    expected = expected_curve(block, dtype)
    assert expected[-1] < expected[0] * 0.7
    found = loss_curve(block, backend, dtype)
    torch.testing.assert_close(found, expected, rtol=ROUNDING[dtype], atol=0)


@pytest.mark.parametrize(("block", "backend"), PAIRS)
@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
def test_it_follows_the_reference(block, backend, dtype):
    assert_follows(block, backend, dtype)


@pytest.mark.parametrize("block", [ConvBlock, AttentionBlock])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_back_end_does_not(monkeypatch, block, fault):
    FAULTS[fault](monkeypatch, block.operator, "portable")
    with pytest.raises(AssertionError, match="not close"):
        assert_follows(block, "portable", torch.float32)
