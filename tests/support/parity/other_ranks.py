"""The parity suite for the convolution in one and three dimensions."""

import math

import pytest
import torch
from hypothesis import given

from deform_compat.checking import reference
from deform_compat.checking.comparison import relative_error
from deform_compat.dispatch.routing import load_backend
from deform_compat.operators.conv import CONV1D, CONV3D
from tests.support.calls import (
    ran_on,
    run,
    run_with_gradients,
)
from tests.support.parity.strategies import convolutions
from tests.support.parity.suite import Parity, each_dtype
from tests.support.parity.volumes import (
    LARGE_VOLUMES,
    ONE_TAP,
    assert_as_exact_as_an_image,
    each_large_volume,
)


class _OtherRankParity(Parity):
    """They run on the convolution's back ends."""

    def random_call(self, **options):
        return self.operator.sample(**options)

    def test_matches_the_reference(self):
        @given(convolutions(self.operator.rank))
        def matches(options):
            self.check(self.make(**options))

        matches()

    @each_dtype
    def test_whole_offsets_and_the_edge(self, dtype):
        self.check(self.make(dtype=dtype, kernel=2, whole=True))

    @pytest.mark.parametrize("wild", [math.nan, math.inf, -1e10, 2.0**31, 3e6])
    def test_a_wild_offset_affects_only_its_own_outputs(self, wild):
        call = self.make(kernel=2)
        offset = call.offset.cpu().clone()
        for axis in range(self.operator.rank):
            offset.flatten(2)[0, axis, 3 * axis + 1] = wild
        output = self.check_output(call._replace(offset=offset.to(self.device)))
        assert output.isnan().sum() == 8 * self.operator.rank * math.isnan(wild)

    def test_a_map_that_is_all_padding(self):
        for axis in range(self.operator.rank):
            size = tuple(0 if one == axis else 2 for one in range(self.operator.rank))
            self.check_without_pixels(self.make(batch=1, size=size, kernel=1, padding=1))


class Conv1dParity(_OtherRankParity):
    operator = CONV1D


class Conv3dParity(_OtherRankParity):
    operator = CONV3D

    def test_a_sample_at_the_end_of_a_row_or_slice_does_not_reach_the_next(self):
        """Those that lie just inside the last row have the slope down to zero, and no other."""
        call = self.make(kernel=1, padding=0, spread=0.0, batch=1)
        for moved in (1 - 2**-24, -1 + 2**-24, -(2**-20)):
            self.check(call._replace(offset=call.offset + moved))
        spoilt = call._replace(input=self.changed(call.input, (0, slice(None), -1), math.nan))
        offset = self.changed(call.offset, (0, 1), 1.5)
        assert not self.check_output(spoilt._replace(offset=offset)).isnan().all()

    @pytest.mark.parametrize("axis", [0, 1, 2])
    def test_a_nan_volume_does_not_leak_into_outside_samples(self, axis):
        call = self.make(batch=4, size=1, kernel=1, padding=0, spread=0.0)
        outside = torch.tensor([-1.0, -1.5, 1.0, 9.0]).view(-1, 1, 1, 1)
        offset = self.changed(call.offset, (slice(None), axis), outside)
        call = call._replace(input=call.input * math.nan, offset=offset)
        assert self.check_output(call).isfinite().all()

    def test_the_extensions_edge_rule(self):
        self.check_zero_edge(self.make(kernel=2, spread=0.0))

    @each_large_volume
    def test_a_large_volume_has_an_images_precision_or_is_declined(self, volume):
        call = self.make(**LARGE_VOLUMES[volume])
        if self.backend in ("native", "npu"):
            with pytest.raises(RuntimeError, match="inexact above 128 rows in float32"):
                run(call)
            return
        with ran_on(self.backend):
            output, gradients = run_with_gradients(call)
        assert_as_exact_as_an_image(volume, output, gradients)

    def test_the_tallest_volume_that_every_back_end_takes_is_exact_at_its_worst(self):
        """Neighbours differ by twice the largest value, and no sample lies on a whole row."""
        call = self.make(**ONE_TAP, size=(9, 13, 2), spread=0.0)
        signs = torch.tensor([1.0, -1.0]).repeat(7)[:13].view(13, 1)
        call = call._replace(input=self.changed(call.input, ..., signs))
        for moved in (-1e-8, 1e-8, 0.5 + 2**-18):
            moved_call = call._replace(offset=self.changed(call.offset, (0, 1), moved))
            with ran_on(self.backend):
                output = run(moved_call)
            rounding = load_backend(call.operator, self.backend).rounding(call)
            allowed = 2e-5 + (3e-3 if rounding.products else 0)
            assert relative_error(output, reference.expected_output(moved_call)) <= allowed
