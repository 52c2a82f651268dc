"""The parity suite, and cases aimed at the tiling. They run on the emulator and on a GPU."""

import math

import pytest
import torch

from deform_compat.checking.comparison import relative_error
from deform_compat.cuda import conv, conv_plans
from deform_compat.operators.attention.call import AttentionTensors
from deform_compat.operators.conv.call import ConvTensors
from deform_compat.operators.draw import random_grad
from tests.cuda.support import misaligned
from tests.support.calls import (
    assert_close_to,
    expected_results,
    ran_on,
    run_with_gradients,
    tolerance,
)
from tests.support.parity.other_ranks import Conv3dParity
from tests.support.parity.suite import AggregateParity, AttentionParity, ConvParity

_SMALL = {"batch": 1, "size": (4, 5), "kernel": (1, 2), "padding": 0}


def _conv(channels, outputs, groups, offset_groups):
    sizes = {"in_channels": channels, "out_channels": outputs}
    return {**_SMALL, **sizes, "groups": groups, "offset_groups": offset_groups}


def _aggregate(groups, depth):
    return {"batch": 1, "size": (4, 5), "channels": groups * depth, "groups": groups}


def _attention(heads, depth):
    return {"heads": heads, "depth": depth, "levels": [(3, 4), (2, 1)], "points": 5, "queries": 5}


CONV_TILINGS = {
    "several-output-tiles": _conv(128, 264, groups=1, offset_groups=1),
    "no-padding": _conv(128, 64, groups=2, offset_groups=16),
    "padded-runs": _conv(140, 6, groups=2, offset_groups=2),
    "short-last-bundle": _conv(37, 37, groups=37, offset_groups=1),
    "bundles-across-offset-groups": _conv(40, 20, groups=10, offset_groups=8),
    "too-many-outputs-to-bundle": _conv(3, 210, groups=3, offset_groups=3),
    "one-channel": _conv(1, 1, groups=1, offset_groups=1),
}
AGGREGATE_TILINGS = {
    "several-runs": _aggregate(groups=1, depth=200),
    "padded-runs": _aggregate(groups=2, depth=136),
    "padded-blocks": _aggregate(groups=5, depth=24),
    "one-channel": _aggregate(groups=11, depth=1),
}
ATTENTION_TILINGS = {
    "several-runs": _attention(heads=1, depth=200),
    "padded-runs": _attention(heads=2, depth=136),
    "padded-blocks": _attention(heads=5, depth=24),
    "one-channel": _attention(heads=11, depth=1),
    "no-padding": _attention(heads=8, depth=32),
}


class _TritonCases:
    backend = "triton"

    def test_a_nan_offset_reaches_the_same_gradients_as_in_the_reference(self):
        call = self.make(**_SMALL)
        self.check(call._replace(offset=self.changed(call.offset, (0, 1, 2, 1), math.nan)))

    def test_tiles_of_pixels_that_span_images(self):
        self.check(self.make(batch=3, size=(9, 11)))

    def test_a_misaligned_input(self):
        call = self.make(**_SMALL)
        channels_last = misaligned(call.input.movedim(self.channel_axis, 3))
        self.check(call._replace(input=channels_last.movedim(3, self.channel_axis)))

    def test_elements_beyond_32_bits(self):
        """A vast image, of which two pixels are set and read. Its other memory is never touched."""
        small = self.make(
            batch=1, size=(2, 1), kernel=1, padding=0, spread=0.0, dtype=torch.float16
        )
        small = small._replace(offset=small.offset + 0.25)
        side = math.isqrt(2**31 // 8) + 8
        try:
            vast = small.input.new_empty(1, side, side, 8)
        except RuntimeError:
            pytest.skip("cannot reserve 4 GiB")
        vast[:, -2:, -1:] = small.input.movedim(self.channel_axis, 3)
        # Both outputs sample the far corner, by way of float32 offsets.
        far = small.offset.float().movedim(self.channel_axis, 3).unflatten(3, (-1, 2)).clone()
        far[:, 0, ..., self.offset_order.index("y")] += side - 2
        far[..., self.offset_order.index("x")] += side - 1
        large = small._replace(
            input=vast.movedim(3, self.channel_axis),
            offset=far.flatten(3).movedim(3, self.channel_axis),
            window=small.window._replace(stride=(side - 1, side)),
        )
        wanted = [name != "input" for name in small.operator.names]
        with ran_on("triton"):
            output, gradients = run_with_gradients(large, wanted=wanted)
        expected, *expected_gradients = expected_results(small, random_grad(small))
        for ours, theirs in zip((output, *gradients[1:]), (expected, *expected_gradients[1:])):
            assert relative_error(ours, theirs) <= tolerance(small)


class TritonConvParity(_TritonCases, ConvParity):
    channel_axis = 1
    offset_order = ("y", "x")

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
    @pytest.mark.parametrize("layer", CONV_TILINGS)
    def test_tilings(self, dtype, layer):
        self.check(self.make(dtype=dtype, **CONV_TILINGS[layer]))

    @pytest.mark.parametrize("value", [math.nan, math.inf])
    def test_a_bad_value_stays_within_its_group_of_a_bundle(self, value):
        call = self.make(groups=4, **_SMALL)
        call = call._replace(input=self.changed(call.input, (0, 2), value))
        grad = self.changed(random_grad(call), (0, 2), value)
        with ran_on("triton"):
            output, gradients = run_with_gradients(call, grad=grad)
        expected, *expected_gradients = expected_results(call, grad)
        allowed = tolerance(call, conv.BACKEND.rounding(call))
        assert relative_error(output, expected) <= allowed
        found = ConvTensors(*gradients)
        right = ConvTensors(*expected_gradients)
        assert relative_error(found.input, right.input) <= allowed
        other_groups = [0, 1, 4, 5, 6, 7]
        error = relative_error(found.weight[other_groups], right.weight[other_groups])
        assert error <= allowed

    def test_planes_with_several_tiles_of_pixels_and_of_channels(self):
        sizes = {"in_channels": 70, "out_channels": 66, "size": (5, 15)}
        call = self.make(kernel=1, padding=0, **sizes)
        self.check(call._replace(input=misaligned(call.input)), grad=misaligned(random_grad(call)))

    def test_a_backward_in_slices_of_the_batch(self, monkeypatch):
        call = self.make(**{**_SMALL, "batch": 3}, in_channels=48, offset_groups=2)
        monkeypatch.setattr(conv_plans, "_SCRATCH_BYTES", 20_000)
        assert len(conv_plans.batch_slices(call)) == 2
        self.check(call)

    @pytest.mark.parametrize(("full", "parts"), [(1, 1), (2, 2), (999, 18)])
    def test_a_small_call_is_cut_into_parts(self, monkeypatch, full, parts):
        monkeypatch.setattr(conv_plans, "_FULL_GPU", full)
        call = self.make(batch=1, size=3, kernel=(2, 3), in_channels=48, out_channels=5)
        self.check(call)
        assert conv_plans.forward_plan(call, "ieee").launch.grid == (1, parts)

    @pytest.mark.parametrize("full", [1, 4, 999])
    def test_a_transposed_product_whole_and_in_parts(self, monkeypatch, full):
        monkeypatch.setattr(conv_plans, "_FULL_GPU", full)
        call = self.make(batch=1, size=5, in_channels=80, out_channels=70, dtype=torch.float16)
        assert conv_plans.forward_plan(call, "half").launch.tiling.product_is_transposed
        self.check(call)

    def test_a_weight_gradient_program_with_several_tiles_of_pixels(self, monkeypatch):
        monkeypatch.setattr(conv_plans, "_WEIGHT_GRADIENT_PROGRAMS", 2)
        self.check(self.make(kernel=1, padding=0, size=(5, 7)))


class TritonConv3dParity(Conv3dParity):
    backend = "triton"

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
    @pytest.mark.parametrize("layer", CONV_TILINGS)
    def test_tilings(self, dtype, layer):
        volume = {"size": (3, 3, 4), "kernel": (2, 1, 2)}
        self.check(self.make(dtype=dtype, **{**CONV_TILINGS[layer], **volume}))

    def test_tiles_of_pixels_that_span_slices_and_volumes(self):
        self.check(self.make(kernel=2, batch=3, size=(3, 4, 6)))

    def test_a_backward_in_slices_of_the_batch(self, monkeypatch):
        call = self.make(kernel=2, batch=5)
        monkeypatch.setattr(conv_plans, "_SCRATCH_BYTES", 1)
        assert len(conv_plans.batch_slices(call)) == 5
        self.check(call)


class TritonAggregateParity(_TritonCases, AggregateParity):
    channel_axis = 3
    offset_order = ("x", "y")

    @pytest.mark.parametrize("layer", AGGREGATE_TILINGS)
    def test_tilings(self, layer):
        self.check(self.make(**AGGREGATE_TILINGS[layer]))


class TritonAttentionParity(AttentionParity):
    backend = "triton"

    @pytest.mark.parametrize("layer", ATTENTION_TILINGS)
    def test_tilings(self, layer):
        self.check(self.make(**ATTENTION_TILINGS[layer]))

    def test_a_level_with_no_points_still_has_pixels(self):
        self.check(self.make(points=(0, 2, 0)))

    def test_a_value_with_no_pixels(self):
        output, _ = self.check(self.make(levels=[(0, 3)], points=1))
        assert not output.any()

    def test_a_misaligned_value(self):
        call = self.make(points=1)
        self.check(call._replace(value=misaligned(call.value)))

    def test_a_nan_gradient_does_not_reach_samples_that_do_not_count(self):
        call = self.make(points=1)
        call = call._replace(locations=call.locations + 9)
        with ran_on("triton"):
            _, gradients = run_with_gradients(call, grad=random_grad(call) * math.nan)
        found = AttentionTensors(*gradients)
        assert not any(gradient.any() for gradient in (found.value, found.locations, found.weights))

    def test_elements_beyond_32_bits(self):
        """A vast level that is never touched, and then one that is."""
        small = self.make(batch=1, levels=[(3, 4)], points=2, dtype=torch.float16)
        side = math.isqrt(2**31 // 8) + 8
        try:
            vast = small.value.new_empty(1, side * side + 12, 2, 4)
        except RuntimeError:
            pytest.skip("cannot reserve 4 GiB")
        vast[:, -12:] = small.value
        shapes = torch.tensor([(side, side), (3, 4)], device=self.device)
        large = small._replace(value=vast, spatial_shapes=shapes, points=(0, 2))
        with ran_on("triton"):
            output, gradients = run_with_gradients(large, wanted=[False, False, True, True])
        assert_close_to(small, output, random_grad(small), gradients)
