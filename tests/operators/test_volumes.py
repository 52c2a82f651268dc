"""Volumes of the size of a scan: their precision, their memory and their limits.

tests/support/parity/suite.py holds each back end to the same precision.
"""

import pytest
import torch

import deform_compat
from deform_compat.checking.tolerances import tolerance
from deform_compat.dispatch.routing import reasons
from deform_compat.operators.backend import Rounding
from deform_compat.operators.conv import CONV3D
from deform_compat.operators.draw import random_grad
from tests.support.calls import as_leaves, assert_matches_reference, ran_on, run, run_with_gradients
from tests.support.memory import training_scratch_bytes
from tests.support.parity.volumes import (
    LARGE_VOLUMES,
    ONE_TAP,
    assert_as_exact_as_an_image,
    each_large_volume,
)
from tests.support.processes import slow

SCAN = {"batch": 1, "in_channels": 4, "out_channels": 4, "mask": False}


def hollow_volume(*size):
    """It has one tap, and no memory behind its tensors."""
    zero = torch.zeros(())
    return CONV3D.sample(**ONE_TAP, mask=False)._replace(
        input=zero.expand(1, 1, *size), offset=zero.expand(1, 3, *size)
    )


@each_large_volume
def test_the_decomposition_is_as_exact_as_for_an_image(volume):
    call = as_leaves(CONV3D.sample(**LARGE_VOLUMES[volume]))
    output = CONV3D.decomposition(call)
    gradients = torch.autograd.grad(output, call.tensors, random_grad(call))
    assert_as_exact_as_an_image(volume, output.detach(), gradients)


@each_large_volume
def test_the_tolerance_does_not_grow(volume):
    assert tolerance(CONV3D.sample(**LARGE_VOLUMES[volume]), Rounding(), torch.float32) == 2e-5


def test_verify_passes_a_large_dilation_in_depth():
    deform_compat.patch(verify=True)
    with ran_on("cpu"):
        run_with_gradients(CONV3D.sample(**LARGE_VOLUMES["dilated-depth"]))


def test_portable_trains_in_less_than_half_the_offsets_memory(monkeypatch):
    """Its buffer has a fixed size, which shrinks here as the volume does from a real scan's."""
    monkeypatch.setattr("deform_compat.cpu.device.Cpu.tile_values", lambda *arguments: 1 << 18)
    call = CONV3D.sample(**SCAN, size=(16, 32, 48))
    assert training_scratch_bytes(call, "portable") <= call.offset.nbytes / 2


def test_scratch_follows_the_input_and_not_the_offsets():
    def scratch(kernel):
        sizes = {"in_channels": 32, "out_channels": 32, "size": (24, 48, 48)}
        call = CONV3D.sample(**{**SCAN, **sizes}, kernel=kernel, padding=kernel // 2)
        return training_scratch_bytes(call, "cpu") / call.input.nbytes

    assert max(scratch(kernel=1), scratch(kernel=3)) < 3


def test_torchvisions_kernel_declines_a_scan():
    (reason,) = reasons("native", hollow_volume(32, 128, 128))
    assert "inexact above 128 rows in float32" in reason


def test_torchvisions_kernel_takes_more_rows_in_float64():
    deform_compat.patch(backend="native")
    call = CONV3D.sample(**ONE_TAP, size=(255, 511, 1), spread=30.0, dtype=torch.float64)
    assert_matches_reference(call, "native")
    taller = CONV3D.sample(**ONE_TAP, size=(257, 511, 1), dtype=torch.float64)
    assert "inexact above 131072 rows in float64" in "".join(reasons("native", taller))


@pytest.mark.parametrize("backend", ["cpu", slow("portable")])
def test_a_volume_may_have_more_rows_than_a_float32_can_count(backend):
    deform_compat.patch(backend=backend)
    depth, height = 2**12 + 1, 2**12
    call = hollow_volume(depth, height, 1)._replace(bias=None, weight=torch.ones(1, 1, 1, 1, 1))
    input = torch.zeros(1, 1, depth, height, 1)
    input[..., -1, -1, 0] = 1
    # Only two outputs are computed, and both sample near the last voxel.
    offset = torch.tensor([[depth - 1.25, -0.5], [height - 1.5, height - 1], [0, 0]])
    window = call.window._replace(stride=(depth - 1, height, 1))
    with ran_on(backend):
        output = run(call._replace(input=input, offset=offset.view(1, 3, 2, 1, 1), window=window))
    assert output.flatten().tolist() == [0.75 * 0.5, 0.5]


def test_portable_takes_a_volume_that_the_kernel_cannot_index():
    assert not reasons("cpu", hollow_volume(1000, 1000, 1000))
    too_large = hollow_volume(1024, 1024, 1024)
    assert reasons("cpu", too_large) == ["one image has about 2**30 pixels or more"]
    assert not reasons("portable", too_large)
