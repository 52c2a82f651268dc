"""The parity suite. Each back end, on each device, subclasses it and names itself."""

import itertools
import math

import pytest
import torch
import torchvision
from hypothesis import given

import deform_compat
from deform_compat.checking import reference
from deform_compat.checking.comparison import relative_error
from deform_compat.checking.tolerances import kink_distance
from deform_compat.core.dtypes import HALF_DTYPES, dtype_name
from deform_compat.dispatch.functions import attend
from deform_compat.dispatch.routing import load_backend, reasons
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.calls import converted, differentiable
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.support.calls import (
    assert_matches_reference,
    assert_same_bits,
    expected_results,
    has_gradient,
    ran_on,
    run,
    run_with_gradients,
    tolerance,
)
from tests.support.parity.strategies import aggregations, attentions, convolutions

ALL_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
each_dtype = pytest.mark.parametrize("dtype", ALL_DTYPES, ids=dtype_name)


class Parity:
    backend: str
    device = "cpu"
    dtypes = ALL_DTYPES  # the first is the default; tests/conftest.py leaves out cases in others

    @pytest.fixture(autouse=True)
    def _forced(self, _unpatched):
        deform_compat.patch(backend=self.backend)

    def make(self, **options):
        return self.random_call(**{"device": self.device, "dtype": self.dtypes[0], **options})

    def check(self, call, **options):
        return assert_matches_reference(call, self.backend, **options)

    def check_output(self, call):
        with ran_on(self.backend):
            output = run(call)
        rounding = load_backend(call.operator, self.backend).rounding(call)
        expected = reference.expected_output(call)
        assert relative_error(output, expected) <= tolerance(call, rounding)
        return output.cpu()

    def check_without_pixels(self, call):
        """Huawei's kernels take no empty tensor. tests/npu/test_limits.py follows such a call."""
        if self.backend in ("npu", "mx_driving") and (why := reasons(self.backend, call)):
            assert why == ["it takes no empty tensors"]
        else:
            self.check(call)

    def check_zero_edge(self, call):
        """For a padded convolution with no offsets, whose first tap begins at -1."""
        call = call._replace(zero_edge=True)
        backend = load_backend(call.operator, self.backend)
        grad = random_grad(call)
        with torch.no_grad():
            actual = backend.backward(call, grad, ["offset"])["offset"]
        expected = expected_results(call, grad)[2]
        assert relative_error(actual, expected) <= tolerance(call, backend.rounding(call))
        assert (actual.cpu()[:, : call.operator.rank, 0] == 0).all()

    def changed(self, tensor, index, value):
        tensor = tensor.cpu().clone()
        tensor[index] = value
        return tensor.to(self.device)

    @pytest.mark.parametrize("dtype", HALF_DTYPES, ids=dtype_name)
    def test_float32_offset_and_mask_with_a_half_input(self, dtype):
        self.check(self.make(dtype=dtype, offset_dtype=torch.float32))

    def test_each_gradient_alone(self):
        call = self.make()
        for only in [index for index, has in enumerate(has_gradient(call)) if has]:
            self.check(call, wanted=[index == only for index in range(len(call.tensors))])

    @pytest.mark.parametrize("layout", ["channels_last", "transposed", "sliced", "expanded"])
    def test_any_strides_in_tensors_and_gradient(self, layout):
        def restride(tensor):
            if layout == "expanded" and not tensor.is_floating_point():
                return tensor
            if layout == "sliced":
                return torch.stack([tensor + 1, tensor], dim=-1)[..., 1]
            if layout == "expanded":
                return tensor[..., :1].expand(tensor.shape)
            if tensor.dim() < 4:
                return tensor
            if layout == "transposed":
                return tensor.transpose(2, 3).contiguous().transpose(2, 3)
            return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

        call = self.make()
        call = call.with_tensors([restride(tensor) for tensor in call.tensors])
        self.check(call, grad=restride(random_grad(call)))


class _WindowParity(Parity):
    nan_places = ((0, 0, 0, 0), (1, 3, 4, 5))  # In the offsets.

    @pytest.mark.parametrize("dtype", HALF_DTYPES, ids=dtype_name)
    def test_half_types_keep_float32_coordinates_on_a_wide_image(self, dtype):
        self.check(self.make(dtype=dtype, batch=1, size=(1, 600)))

    @pytest.mark.parametrize("axis", [0, 1])
    def test_a_long_side_costs_no_precision(self, axis):
        def pair(along, across):
            return (across, along) if axis else (along, across)

        call = self.make(batch=1, size=pair(65536, 1), stride=pair(3449, 1))
        if load_backend(call.operator, self.backend).rounding(call).positions:
            assert "inexact on a side above 16384" in "".join(reasons(self.backend, call))
        else:
            self.check(call)

    @pytest.mark.parametrize("length", [1, 7, 33])
    def test_zero_offsets_take_the_right_hand_derivative(self, length):
        self.check(self.make(batch=1, size=(length, 5), spread=0.0))
        self.check(self.make(batch=1, size=(5, length), spread=0.0))

    def test_whole_number_offsets(self):
        call = self.make(spread=4.0)
        self.check(call._replace(offset=call.offset.round()))

    def test_arguments_are_untouched(self):
        call = self.make()
        call = call._replace(offset=self.changed(call.offset, (0, 1, 2, 3), math.inf))
        grad = random_grad(call)
        before = [tensor.cpu().clone() for tensor in (*call.tensors, grad)]
        self.check(call, grad=grad)
        assert_same_bits([tensor.cpu() for tensor in (*call.tensors, grad)], before)

    @each_dtype
    def test_a_nan_offset_spoils_only_its_own_outputs(self, dtype):
        call = self.make(dtype=dtype)
        for index in self.nan_places:
            call = call._replace(offset=self.changed(call.offset, index, math.nan))
        output = self.check_output(call)
        assert 0 < output.isnan().sum() <= 2 * 8
        with ran_on(self.backend):
            grad_input = run_with_gradients(call)[1][0]
        assert grad_input.cpu().isfinite().all()

    @each_dtype
    def test_huge_offsets_are_outside_samples(self, dtype):
        call = self.make(dtype=dtype)
        huge = [math.inf, 1e10, 2.0**31, 2.0**32, 3e38]
        for place, (value, sign) in enumerate(itertools.product(huge, (1, -1))):
            value = torch.tensor(sign * value).to(dtype)
            index = (place % 2, place % 7, place % 5, place % 9)
            call = call._replace(offset=self.changed(call.offset, index, value))
        output, gradients = self.check(call)
        assert all(tensor.cpu().isfinite().all() for tensor in (output, *gradients))

    @pytest.mark.parametrize("shift", [-1.0, -1.5, -9.0, 1.0, 1.5, 9.0])
    def test_a_nan_image_does_not_leak_into_outside_samples(self, shift):
        call = self.make(size=1, kernel=1, padding=0, spread=0.0)
        call = call._replace(input=call.input * math.nan, offset=call.offset + shift)
        assert self.check_output(call).isfinite().all()

    def test_a_map_smaller_than_the_kernel(self):
        self.check(self.make(size=(1, 2), kernel=5, padding=2))
        self.check(self.make(size=2, kernel=3, stride=2, padding=0))

    @pytest.mark.parametrize("size", [(2, 0), (0, 2)])
    def test_a_map_that_is_all_padding(self, size):
        self.check_without_pixels(self.make(size=size, padding=2))


class ConvParity(_WindowParity):
    random_call = staticmethod(random_conv)

    @each_dtype
    def test_matches_the_reference(self, dtype):
        @given(convolutions())
        def matches(options):
            self.check(self.make(dtype=dtype, **options))

        matches()

    def test_matches_torchvision(self):
        @given(convolutions())
        def matches(options):
            call = self.make(**options)
            deform_compat.unpatch()
            expected = run_with_gradients(random_conv(**options), torchvision.ops.deform_conv2d)
            deform_compat.patch(backend=self.backend)
            with ran_on(self.backend):
                actual = run_with_gradients(call)
            backend = load_backend(call.operator, self.backend)
            rounding = backend.rounding(call)._replace(positions=True)
            allowed = 2 * tolerance(call, rounding)
            assert relative_error(actual[0], expected[0]) <= allowed
            for index, (ours, stock) in enumerate(zip(actual[1], expected[1])):
                is_offset = index == 1
                if stock is not None and not (
                    is_offset and backend.with_own_edge_rule(call).zero_edge
                ):
                    ignore = (
                        call.operator.kinks(call, kink_distance(call, rounding))["offset"]
                        if is_offset
                        else None
                    )
                    assert relative_error(ours, stock, ignore) <= allowed

        matches()

    @pytest.mark.parametrize(
        "options",
        [
            {"in_channels": 96, "out_channels": 80, "size": (11, 13)},
            {"in_channels": 64, "out_channels": 24, "offset_groups": 8},
            {"in_channels": 24, "out_channels": 24, "groups": 24},
            {"in_channels": 12, "out_channels": 36, "groups": 12, "offset_groups": 4},
            {"in_channels": 36, "out_channels": 10, "groups": 2, "offset_groups": 3},
            {"in_channels": 16, "out_channels": 8, "kernel": 7, "padding": 3, "batch": 1},
        ],
        ids=["wide", "thin-offset-groups", "depthwise", "multiplier", "crossed-groups", "7x7"],
    )
    def test_layer_shapes(self, options):
        self.check(self.make(**options))

    def test_the_extensions_edge_rule(self):
        self.check_zero_edge(self.make(spread=0.0))


class AggregateParity(_WindowParity):
    random_call = staticmethod(random_aggregate)

    @each_dtype
    def test_matches_the_reference(self, dtype):
        @given(aggregations())
        def matches(options):
            self.check(self.make(dtype=dtype, **options))

        matches()

    @pytest.mark.parametrize("depth", [16, 32, 80])
    def test_layer_shapes(self, depth):
        self.check(self.make(channels=4 * depth, groups=4, size=7, offset_scale=2.0))


class AttentionParity(Parity):
    random_call = staticmethod(random_attention)

    @each_dtype
    def test_matches_the_reference(self, dtype):
        @given(attentions())
        def matches(options):
            self.check(self.make(dtype=dtype, **options))

        matches()

    @pytest.mark.parametrize(("heads", "depth", "points"), [(8, 32, 4), (16, 16, 2), (2, 80, 8)])
    def test_layer_shapes(self, heads, depth, points):
        self.check(self.make(heads=heads, depth=depth, points=points))

    @pytest.mark.parametrize("dtype", HALF_DTYPES, ids=dtype_name)
    def test_half_types_keep_float32_coordinates_on_a_wide_level(self, dtype):
        self.check(self.make(dtype=dtype, levels=[(1, 601)]))

    def test_whole_pixels_take_the_right_hand_slope_and_the_edge_none(self):
        self.check(self.make(batch=1, levels=[(4, 8)], queries=None, whole=True))

    def spoilt(self, dtype, locations, weight):
        """Query n of head n % 2 in image n % 2 gets the nth location."""
        call = self.make(dtype=dtype)
        for place, value in enumerate(locations):
            index, value = (place % 2, place, place % 2, place), torch.tensor(value).to(dtype)
            call = call._replace(
                locations=self.changed(call.locations, (*index, place % 2), value),
                weights=self.changed(call.weights, index, weight),
            )
        return call

    @each_dtype
    def test_huge_locations_count_for_nothing(self, dtype):
        largest = torch.finfo(dtype).max
        call = self.spoilt(dtype, [6e4, -6e4, min(2.0**31, largest), min(3e38, largest)], 0.5)
        output, gradients = self.check(call)
        assert all(t is None or t.cpu().isfinite().all() for t in (output, *gradients))

    @each_dtype
    @pytest.mark.parametrize(
        ("locations", "weight"),
        [([math.nan, math.inf, -math.inf], 0.0), ([0.5, 9.0, -9.0], math.nan)],
        ids=["location", "weight"],
    )
    def test_a_nan_shows_in_its_querys_head(self, dtype, locations, weight):
        call = self.spoilt(dtype, locations, weight)
        spoilt = self.check_output(call).isnan().unflatten(2, call.value.shape[2:])
        assert spoilt.all(dim=3).nonzero().tolist() == [[0, 0, 0], [0, 2, 0], [1, 1, 1]]
        assert spoilt.sum() == 3 * call.value.shape[3]

    @each_dtype
    def test_under_the_extensions_rule_it_counts_for_nothing(self, dtype):
        locations = [math.nan, math.inf, -math.inf, 6e4, -6e4, 2.0**31, 3e38]
        call = self.spoilt(dtype, locations, math.nan)._replace(skips_nan=True)
        before = converted(call, lambda tensor: tensor.cpu().clone()).tensors

        def extension(*tensors, points):
            return attend(*tensors, points, skips_nan=True)

        output, gradients = self.check(call, function=extension)
        assert all(t is None or t.cpu().isfinite().all() for t in (output, *gradients))
        assert not gradients[2].cpu()[0, 0, 0, 0].any()
        assert_same_bits([tensor.cpu() for tensor in call.tensors], list(before))

    def test_a_nan_pixel_spoils_only_the_samples_that_touch_it(self):
        call = self.make(queries=40)
        for pixel in (0, 62, -1):  # the first and last of levels
            call = call._replace(value=self.changed(call.value, (0, pixel), math.nan))
        output = self.check_output(call)
        assert 0 < output.isnan().sum() < output[0].numel()

    def test_an_empty_level(self):
        self.check(self.make(levels=[(3, 4), (0, 5), (2, 2)]))

    def test_only_empty_levels(self):
        self.check_without_pixels(self.make(levels=[(0, 2), (3, 0)], queries=3))

    @pytest.mark.parametrize(
        "shapes",
        [
            [(70, 90), (4, 5), (2, 3)],
            [(7, 8), (4, 5), (2, 3)],
            [(-7, -9), (4, 5), (2, 3)],
            [(2**32, 2**32), (83, 1), (2, 3)],
            [(-1, 100), (183, 1), (2, 3)],
        ],
    )
    def test_shapes_that_stop_fitting_give_an_error_or_nan(self, shapes):
        call = self.make()
        self.check(call)  # a device's tensor is not read again
        call = call._replace(spatial_shapes=torch.tensor(shapes).to(self.device))
        if (self.device == "cpu" and self.backend != "triton") or self.backend == "grid_sample":
            with pytest.raises(RuntimeError, match=r"spatial_shapes is|a level's"):
                run(call)
        else:
            backend = load_backend(call.operator, self.backend)
            assert backend.forward(call).cpu().isnan().all()
            backend.backward(call, random_grad(call), differentiable(call))
