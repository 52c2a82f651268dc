"""The parity suite on a real Ascend NPU."""

import importlib
import importlib.util
import os

import pytest

from tests.npu import recorded
from tests.npu.parity import MxDrivingParity, NpuParity
from tests.parity.suite import AggregateParity, ConvParity


def _has_npu():
    if importlib.util.find_spec("torch_npu") is None:
        return False
    return importlib.import_module("torch_npu").npu.is_available()


if not _has_npu():
    pytest.skip("no Ascend NPU", allow_module_level=True)


class TestNpu(NpuParity):
    pass


class TestPortable(ConvParity):
    backend = "portable"
    device = "npu"
    dtypes = NpuParity.dtypes


class TestPortableAggregate(AggregateParity):
    backend = "portable"
    device = "npu"
    dtypes = NpuParity.dtypes


@pytest.mark.skipif(
    not os.environ.get("TEST_MX_DRIVING"),
    reason="importing mx_driving rewires torch: set TEST_MX_DRIVING=1 and run this file alone",
)
class TestMxDriving(MxDrivingParity):
    @pytest.fixture(autouse=True)
    def _imported(self):
        importlib.import_module("mx_driving")


def test_the_chip_gives_huaweis_recorded_numbers():
    recorded.assert_operators_match()
