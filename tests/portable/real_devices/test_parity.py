"""The parity suite, for each back end in the device's order."""

import os

import pytest
import torch
from hypothesis import given, settings

from deform_compat.core.device import device_named
from tests.portable.real_devices import DEVICE, needs_autograd, on_device
from tests.support.parity import other_ranks, suite
from tests.support.parity.other_ranks import Conv3dParity
from tests.support.parity.suite import AggregateParity, AttentionParity, ConvParity

pytestmark = [*on_device, needs_autograd]
if "TEST_DEVICE" not in os.environ:  # The quick tests have portable on a stand-in device.
    pytestmark.append(pytest.mark.slow)
has_grid_sample = pytest.mark.skipif(
    "grid_sample" not in device_named(DEVICE).order, reason=f"{DEVICE} runs grid_sample on the host"
)


@pytest.fixture(autouse=True)
def _few_examples(monkeypatch):
    """These devices compile each new shape."""

    def given_few(*strategies):
        return lambda test: settings(max_examples=6)(given(*strategies)(test))

    for module in (suite, other_ranks):
        monkeypatch.setattr(module, "given", given_few)


class _OnDevice:
    device = DEVICE
    backend = "portable"
    dtypes = (torch.float32,)


class TestConv(_OnDevice, ConvParity):
    pass


class TestConv3d(_OnDevice, Conv3dParity):
    pass


class TestAggregate(_OnDevice, AggregateParity):
    pass


class TestAttention(_OnDevice, AttentionParity):
    pass


@has_grid_sample
class TestGridSampleAggregate(_OnDevice, AggregateParity):
    backend = "grid_sample"


@has_grid_sample
class TestGridSampleAttention(_OnDevice, AttentionParity):
    backend = "grid_sample"
