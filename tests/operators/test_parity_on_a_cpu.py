"""The parity suite on a CPU. tests/cpu has it for our own kernel."""

import pytest
import torch

from deform_compat.cpu.device import Cpu
from tests.support.parity.other_ranks import Conv1dParity, Conv3dParity
from tests.support.parity.suite import AggregateParity, AttentionParity, ConvParity


class TestNative(ConvParity):
    backend = "native"
    dtypes = (torch.float32, torch.float64)  # Its float16 is compared with torchvision alone.


class TestPortable(ConvParity):
    backend = "portable"


class TestPortable1d(Conv1dParity):
    backend = "portable"


class TestPortable3d(Conv3dParity):
    backend = "portable"


class TestNative3d(Conv3dParity):
    backend = "native"
    dtypes = TestNative.dtypes


class TestPortableAggregate(AggregateParity):
    backend = "portable"


class TestPortableAttention(AttentionParity):
    backend = "portable"


class _AsOnOtherDevices:
    """Makes the portable back end use small tiles, and no embedding_bag."""

    backend = "portable"
    dtypes = (torch.float32,)

    @pytest.fixture(autouse=True)
    def _small_tiles(self, monkeypatch):
        monkeypatch.setattr(Cpu, "tile_values", lambda *_: 3000)
        monkeypatch.setattr(Cpu, "has_embedding_bag", False)


class TestPortableInSmallTiles(_AsOnOtherDevices, ConvParity):
    pass


class TestPortableAggregateInSmallTiles(_AsOnOtherDevices, AggregateParity):
    pass


class TestPortableAttentionInSmallTiles(_AsOnOtherDevices, AttentionParity):
    pass


class TestGridSampleAggregate(AggregateParity):
    backend = "grid_sample"


class TestGridSampleAttention(AttentionParity):
    backend = "grid_sample"
