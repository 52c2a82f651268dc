"""The parity suite on the stand-in NPU."""

import pytest
import torch

from tests.npu.parity import MxDrivingAttentionParity, MxDrivingParity, NpuParity
from tests.support.parity.suite import Conv1dParity, Conv3dParity

pytestmark = pytest.mark.stand_in("npu")


@pytest.mark.usefixtures("chip")
class TestEmulated910(NpuParity):
    dtypes = (torch.float32, torch.float16)


@pytest.mark.parametrize("chip", ["950"], indirect=True)
class TestEmulated950WithoutHf32(NpuParity):
    dtypes = (torch.float32, torch.bfloat16)

    @pytest.fixture(autouse=True)
    def _full_precision(self, chip):
        torch.npu.conv.allow_hf32 = False


@pytest.mark.usefixtures("chip")
class TestEmulated1d(Conv1dParity):
    backend = "npu"
    device = "npu"
    dtypes = (torch.float32,)


@pytest.mark.usefixtures("chip")
class TestEmulated3d(Conv3dParity):
    backend = "npu"
    device = "npu"
    dtypes = (torch.float32,)


@pytest.mark.usefixtures("fused")
class TestMxDrivingStandIn(MxDrivingParity):
    pass


@pytest.mark.usefixtures("fused")
class TestMxDrivingAttentionStandIn(MxDrivingAttentionParity):
    dtypes = (torch.float32, torch.bfloat16)
