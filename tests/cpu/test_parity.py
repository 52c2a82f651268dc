import pytest

from tests.parity.suite import AggregateParity, AttentionParity, ConvParity


@pytest.fixture(autouse=True, params=["avx512", "avx2", "baseline"])
def _each_build(request, use_build):
    use_build(request.param)


class TestConv(ConvParity):
    backend = "cpu"


class TestAggregate(AggregateParity):
    backend = "cpu"


class TestAttention(AttentionParity):
    backend = "cpu"
