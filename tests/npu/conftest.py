import pytest
import torch

from tests.npu import mx_driving
from tests.npu.emulator import CHIP_NAMES, Emulator
from tests.support.stand_ins import device


@pytest.fixture
def chip(request, monkeypatch):
    """The emulator behind torch_npu's operators. Nothing may fall back to the CPU."""
    monkeypatch.setattr(torch.npu.conv, "allow_hf32", True)
    device.events.clear()
    generation = getattr(request, "param", "910")
    monkeypatch.setattr(torch.npu, "get_device_name", lambda _=None: CHIP_NAMES[generation])
    with Emulator(generation).on_device() as emulator:
        yield emulator
    assert device.events["cpu fallback"] == 0


@pytest.fixture
def fused(chip, monkeypatch):
    """As if the program had imported mx_driving."""
    return mx_driving.pretend_imported(monkeypatch)
