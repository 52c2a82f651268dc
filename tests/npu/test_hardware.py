"""The parity suite on a real Ascend NPU."""

import importlib
import importlib.util
import os

import pytest

from tests.npu import recorded
from tests.npu.parity import MxDrivingAttentionParity, MxDrivingParity, NpuParity
from tests.support.parity.suite import AggregateParity, AttentionParity, ConvParity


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


class TestPortableAttention(AttentionParity):
    backend = "portable"
    device = "npu"
    dtypes = NpuParity.dtypes


class _WithMxDriving:
    @pytest.fixture(autouse=True)
    def _imported(self):
        if not os.environ.get("TEST_MX_DRIVING"):
            pytest.skip("importing mx_driving rewires torch: run alone, with TEST_MX_DRIVING=1")
        importlib.import_module("mx_driving")


class TestMxDriving(_WithMxDriving, MxDrivingParity):
    pass


class TestMxDrivingAttention(_WithMxDriving, MxDrivingAttentionParity):
    pass


def test_the_chip_gives_huaweis_recorded_numbers():
    recorded.assert_operators_match()
