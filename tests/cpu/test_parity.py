import pytest

from tests.support.parity.other_ranks import Conv1dParity, Conv3dParity
from tests.support.parity.suite import AggregateParity, AttentionParity, ConvParity


@pytest.fixture(autouse=True, params=["avx512", "avx2", "baseline"])
def _each_build(request, use_build):
    use_build(request.param)


class TestConv1d(Conv1dParity):
    backend = "cpu"


class TestConv3d(Conv3dParity):
    backend = "cpu"


class TestConv(ConvParity):
    backend = "cpu"


class TestAggregate(AggregateParity):
    backend = "cpu"


class TestAttention(AttentionParity):
    backend = "cpu"
