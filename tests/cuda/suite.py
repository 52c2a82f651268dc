"""The parity suite, and cases aimed at the tiling. They run on the interpreter and on a GPU."""

import math

import pytest
import torch

from deform_compat.checking.comparison import relative_error
from deform_compat.cuda import conv_plans
from deform_compat.operators.attention.call import AttentionTensors
from deform_compat.operators.conv.call import ConvTensors
from deform_compat.operators.draw import random_grad
from tests.support.calls import (
    assert_close_to,
    expected_results,
    ran_on,
    run_with_gradients,
    tolerance,
)
from tests.support.parity.suite import AggregateParity, AttentionParity, ConvParity

_SMALL = {"batch": 1, "size": (4, 5), "kernel": (1, 2), "padding": 0}


def _misaligned(tensor):
    """A contiguous copy that begins one element into its storage."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


class _TritonCases:
    backend = "triton"

    def test_a_nan_offset_reaches_the_same_gradients_as_in_the_reference(self):
        call = self.make(**_SMALL)
        self.check(call._replace(offset=self.changed(call.offset, (0, 1, 2, 1), math.nan)))

    def test_tiles_of_pixels_that_span_images(self):
        self.check(self.make(**{**_SMALL, "batch": 3, "size": (5, 6)}))

    def test_a_misaligned_input(self):
        call = self.make(**_SMALL)
        channels_last = _misaligned(call.input.movedim(self.channel_axis, 3))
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
    @pytest.mark.parametrize(
        ("channels", "outputs", "groups", "offset_groups"),
        [
            pytest.param(128, 264, 1, 1, id="several-output-tiles"),
            pytest.param(128, 64, 2, 16, id="no-padding"),
            pytest.param(140, 6, 2, 2, id="padded-runs"),
            pytest.param(37, 37, 37, 1, id="short-last-bundle"),
            pytest.param(40, 20, 10, 8, id="bundles-across-offset-groups"),
            pytest.param(3, 210, 3, 3, id="too-many-outputs-to-bundle"),
            pytest.param(1, 1, 1, 1, id="one-channel"),
        ],
    )
    def test_tilings(self, dtype, channels, outputs, groups, offset_groups):
        layer = {"in_channels": channels, "out_channels": outputs, "offset_groups": offset_groups}
        self.check(self.make(dtype=dtype, groups=groups, **layer, **_SMALL))

    @pytest.mark.parametrize("value", [math.nan, math.inf])
    def test_a_bad_value_stays_within_its_group_of_a_bundle(self, value):
        call = self.make(groups=4, **_SMALL)
        call = call._replace(input=self.changed(call.input, (0, 2), value))
        grad = self.changed(random_grad(call), (0, 2), value)
        with ran_on("triton"):
            output, gradients = run_with_gradients(call, grad=grad)
        expected, *expected_gradients = expected_results(call, grad)
        assert relative_error(output, expected) <= tolerance(call)
        found = ConvTensors(*gradients)
        right = ConvTensors(*expected_gradients)
        assert relative_error(found.input, right.input) <= tolerance(call)
        other_groups = [0, 1, 4, 5, 6, 7]
        error = relative_error(found.weight[other_groups], right.weight[other_groups])
        assert error <= tolerance(call)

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

    def test_a_weight_gradient_program_with_several_tiles_of_pixels(self, monkeypatch):
        monkeypatch.setattr(conv_plans, "_WEIGHT_GRADIENT_PROGRAMS", 2)
        self.check(self.make(kernel=1, padding=0, size=(5, 7)))


class TritonAggregateParity(_TritonCases, AggregateParity):
    channel_axis = 3
    offset_order = ("x", "y")

    @pytest.mark.parametrize(("groups", "depth"), [(1, 200), (2, 136), (5, 24), (11, 1)])
    def test_tilings(self, groups, depth):
        self.check(self.make(channels=groups * depth, groups=groups, **_SMALL))


class TritonAttentionParity(AttentionParity):
    backend = "triton"

    @pytest.mark.parametrize(("heads", "depth"), [(1, 200), (2, 136), (5, 24), (11, 1), (8, 32)])
    def test_tilings(self, heads, depth):
        self.check(
            self.make(heads=heads, depth=depth, levels=[(3, 4), (2, 1)], points=1, queries=5)
        )

    def test_a_level_with_no_points_still_has_pixels(self):
        self.check(self.make(points=(0, 2, 0)))

    def test_a_value_with_no_pixels(self):
        output, _ = self.check(self.make(levels=[(0, 3)], points=1))
        assert not output.any()

    def test_a_misaligned_value(self):
        call = self.make(points=1)
        self.check(call._replace(value=_misaligned(call.value)))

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
