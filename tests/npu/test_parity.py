"""The parity suite on the stand-in NPU."""

import pytest
import torch

import deform_compat
from deform_compat.operators.conv import CONV3D
from tests.npu.parity import MxDrivingAttentionParity, MxDrivingParity, NpuParity
from tests.support.calls import assert_matches_reference
from tests.support.parity.other_ranks import Conv1dParity, Conv3dParity
from tests.support.parity.volumes import ONE_TAP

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

    @pytest.mark.parametrize(
        ("precision", "size", "backend"),
        [
            (torch.float32, (9, 13, 2), "npu"),
            (torch.float32, (9, 14, 2), "portable"),
            (torch.float16, (31, 63, 2), "npu"),
            (torch.float16, (33, 63, 2), "portable"),
        ],
        ids=str,
    )
    def test_a_volume_with_too_many_rows_goes_to_portable(self, precision, size, backend):
        deform_compat.unpatch()
        call = CONV3D.sample(**ONE_TAP, size=size, dtype=precision, device="npu", spread=5.0)
        assert_matches_reference(call, backend)


@pytest.mark.usefixtures("fused")
class TestMxDrivingStandIn(MxDrivingParity):
    pass


@pytest.mark.usefixtures("fused")
class TestMxDrivingAttentionStandIn(MxDrivingAttentionParity):
    dtypes = (torch.float32, torch.bfloat16)
