"""The parity suite as it applies to Huawei's kernels, emulated or real."""

import math

import pytest
import torch

from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import run
from tests.support.parity.suite import AttentionParity, ConvParity


class NpuParity(ConvParity):
    backend = "npu"
    device = "npu"
    dtypes = (torch.float32, *HALF_DTYPES)

    def test_a_map_smaller_than_the_kernel(self):
        self.check(self.make(size=(1, 2), kernel=5, padding=2))
        with pytest.raises(RuntimeError, match="larger than the padded input"):
            run(self.make(size=2, kernel=3, stride=2, padding=0))

    @pytest.mark.parametrize(("groups", "offset_groups"), [(1, 3), (2, 1), (2, 3), (6, 2), (3, 3)])
    def test_a_nan_offset_spoils_only_the_weight_groups_that_use_it(self, groups, offset_groups):
        call = self.make(in_channels=12, out_channels=6, groups=groups, offset_groups=offset_groups)
        call = call._replace(offset=self.changed(call.offset, (1, -1, 2, 3), math.nan))
        assert self.check_output(call).isnan().any()


class MxDrivingParity(ConvParity):
    """Each test's layer is bent into the one kind that the fused kernel takes."""

    backend = "mx_driving"
    device = "npu"
    dtypes = (torch.float32,)

    @staticmethod
    def random_call(**options):
        layer = {"in_channels": 256, "out_channels": 64, "kernel": 3, "offset_groups": 1}
        window = {"stride": 1, "padding": 1, "dilation": 1}
        return random_conv(**{**options, **layer, **window, "groups": 1})

    def test_matches_torchvision(self, monkeypatch):
        monkeypatch.setattr("tests.support.parity.suite.random_conv", self.random_call)
        super().test_matches_torchvision()

    test_a_map_that_is_all_padding = None  # With its one window, such a map has no output.

    # These assume their own layer, so the next two take their place.
    test_a_nan_image_does_not_leak_into_outside_samples = None
    test_a_nan_offset_spoils_only_its_own_outputs = None

    def test_a_nan_offset_spoils_only_its_own_pixel(self):
        call = self.make()
        call = call._replace(offset=self.changed(call.offset, (1, 3, 4, 5), math.nan))
        assert self.check_output(call).isnan().sum() == 64

    def test_a_nan_image_does_not_leak_into_samples_on_its_edge(self):
        call = self.make(size=1, spread=0.0)
        offset = self.changed(call.offset, (slice(None), 8), -1.0)  # This is the centre tap's y.
        call = call._replace(input=call.input * math.nan, offset=offset)
        assert self.check_output(call).isfinite().all()

    @pytest.mark.parametrize(("channels", "groups"), [(64, 1), (256, 8), (512, 1)])
    def test_layer_shapes(self, channels, groups):
        shape = {"in_channels": channels, "out_channels": 128, "groups": groups}
        call = random_conv(batch=1, size=(4, 5), device=self.device, **shape)
        if channels == 512:
            self.check(call)
        else:  # Its backward does not take these layers.
            self.check_output(call)


class MxDrivingAttentionParity(AttentionParity):
    """Each test's layer is bent into one that the kernel takes."""

    backend = "mx_driving"
    device = "npu"
    dtypes = NpuParity.dtypes

    @staticmethod
    def random_call(points=4, heads=2, depth=8, **options):
        points = points if isinstance(points, int) else max(points)
        depth = 8 * math.ceil(depth / 8)
        return random_attention(points=points, heads=min(heads, 8), depth=depth, **options)
