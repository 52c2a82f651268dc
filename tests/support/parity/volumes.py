"""Volumes whose positions no float32 could hold as rows of one tall image."""

import functools

import pytest

from deform_compat.checking.comparison import relative_error
from deform_compat.operators.conv import CONV3D
from deform_compat.operators.draw import random_grad
from tests.support.calls import expected_results
from tests.support.processes import slow

ONE_TAP = {"batch": 1, "in_channels": 1, "out_channels": 1, "kernel": 1, "padding": 0}
LARGE_VOLUMES = {
    "short-offsets": {**ONE_TAP, "size": (512, 512, 2), "spread": 3.0},
    "long-offsets": {**ONE_TAP, "size": (512, 512, 2), "spread": 30.0},
    "dilated-depth": {
        **ONE_TAP,
        "size": (13, 128, 1),
        "kernel": (3, 1, 1),
        "padding": (12, 0, 0),
        "dilation": (12, 1, 1),
        "spread": 0.05,
    },
}
each_large_volume = pytest.mark.parametrize(
    "volume", [slow("short-offsets"), "long-offsets", "dilated-depth"]
)


@functools.cache  # Each back end is held to the same results.
def _expected(volume):
    call = CONV3D.sample(**LARGE_VOLUMES[volume])
    return expected_results(call, random_grad(call))


def assert_as_exact_as_an_image(volume, output, gradients):
    """In float32. No value is left out, and the limit does not depend on the call."""
    for name, actual, expected in zip(
        ("output", *CONV3D.names), (output, *gradients), _expected(volume)
    ):
        assert relative_error(actual, expected) <= 2e-5, name
