"""The parity suite, for each back end in the device's order."""

import pytest
import torch
from hypothesis import given, settings

from deform_compat.core.device import device_named
from tests.portable.real_devices import DEVICE, needs_autograd, on_it
from tests.support.parity import suite
from tests.support.parity.suite import AggregateParity, AttentionParity, Conv3dParity, ConvParity

pytestmark = [*on_it, needs_autograd]
has_grid_sample = pytest.mark.skipif(
    "grid_sample" not in device_named(DEVICE).order, reason=f"{DEVICE} runs grid_sample on the host"
)


@pytest.fixture(autouse=True)
def _few_examples(monkeypatch):
    """These devices compile each new shape."""
    monkeypatch.setattr(suite, "given", lambda *a: lambda f: settings(max_examples=6)(given(*a)(f)))


class _OnIt:
    device, backend, dtypes = DEVICE, "portable", (torch.float32,)


class TestConv(_OnIt, ConvParity):
    pass


class TestConv3d(_OnIt, Conv3dParity):
    pass


class TestAggregate(_OnIt, AggregateParity):
    pass


class TestAttention(_OnIt, AttentionParity):
    pass


@has_grid_sample
class TestGridSampleAggregate(_OnIt, AggregateParity):
    backend = "grid_sample"


@has_grid_sample
class TestGridSampleAttention(_OnIt, AttentionParity):
    backend = "grid_sample"
