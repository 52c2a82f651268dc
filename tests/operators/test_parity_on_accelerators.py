"""The parity suite on each accelerator that is present.

tests/cuda has the triton back end, and tests/npu has Ascend.
"""

import math

import pytest
import torch
import torchvision

import deform_compat
from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.dispatch.routing import reasons
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import as_leaves, assert_matches_reference, assert_same_bits, ran_on, run
from tests.support.parity.suite import AggregateParity, AttentionParity, ConvParity


def is_present(device):
    module = torch.backends.mps if device == "mps" else getattr(torch, device, None)
    return module is not None and module.is_available()


@pytest.mark.parametrize("device", ["cuda", "mps", "xpu"])
def test_the_default_route(device):
    if not is_present(device):
        pytest.skip(f"no {device} device, so its parity suites are left out too")
    deform_compat.patch()
    call = random_conv(device=device)
    route = run(as_leaves(call), deform_compat.explain)
    assert_matches_reference(call, route.backend)


class _OnCuda:
    device = "cuda"
    __test__ = is_present(device)


class _OnMps:
    device = "mps"
    __test__ = is_present(device)
    dtypes = (torch.float32, *HALF_DTYPES)


class _OnXpu:
    device = "xpu"
    __test__ = is_present(device)
    dtypes = (torch.float32, *HALF_DTYPES)  # Not every Intel GPU has float64.


class _Native(ConvParity):
    """torchvision's float16 is no match for the reference, so subclasses leave it out."""

    backend = "native"

    @pytest.fixture(autouse=True)
    def _has_kernels(self):
        call = random_conv(device=self.device)._replace(training=True)
        declined = reasons("native", call)
        if declined:
            pytest.skip("; ".join(declined))


class _Portable(ConvParity):
    backend = "portable"


class _PortableAggregate(AggregateParity):
    backend = "portable"


class _PortableAttention(AttentionParity):
    backend = "portable"


class TestNativeOnCuda(_OnCuda, _Native):
    dtypes = (torch.float32, torch.float64)
    # torchvision's kernel drops a sample whose other coordinate is outside. These two are inside.
    nan_places = ((0, 1, 3, 3), (1, 3, 4, 5))

    def test_a_nan_offset_of_a_sample_outside_the_image_keeps_torchvisions_bits(self):
        call = self.make()
        call.offset[0, :2, 0, 0] = torch.tensor([math.nan, -5.0])
        with ran_on("native"):
            output = run(call)
        deform_compat.unpatch()
        assert_same_bits(output, run(call, torchvision.ops.deform_conv2d))


class TestNativeOnMps(_OnMps, _Native):
    dtypes = (torch.float32,)


class TestNativeOnXpu(_OnXpu, _Native):
    dtypes = (torch.float32,)


class TestPortableOnCuda(_OnCuda, _Portable):
    pass


class TestPortableOnMps(_OnMps, _Portable):
    pass


class TestPortableOnXpu(_OnXpu, _Portable):
    pass


class TestPortableAggregateOnCuda(_OnCuda, _PortableAggregate):
    pass


class TestPortableAggregateOnMps(_OnMps, _PortableAggregate):
    pass


class TestPortableAggregateOnXpu(_OnXpu, _PortableAggregate):
    pass


class TestPortableAttentionOnCuda(_OnCuda, _PortableAttention):
    pass


class TestPortableAttentionOnMps(_OnMps, _PortableAttention):
    pass


class TestPortableAttentionOnXpu(_OnXpu, _PortableAttention):
    pass


class TestGridSampleAggregateOnCuda(_OnCuda, AggregateParity):
    backend = "grid_sample"


class TestGridSampleAttentionOnCuda(_OnCuda, AttentionParity):
    backend = "grid_sample"
