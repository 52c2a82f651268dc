"""The kernel's buffers, beside the image and beside what torchvision takes."""

import math

import pytest
import torch

import deform_compat
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import as_leaves, assert_matches_reference, ran_on, run, run_with_gradients
from tests.support.memory import peak_bytes
from tests.support.ways import early_name, needs_torchvision_float16


@pytest.mark.parametrize(("channels", "offset_groups"), [(1, 1), (3, 1), (4, 4)])
def test_a_thin_image_takes_about_its_size_in_each_direction(channels, offset_groups, use_threads):
    use_threads(1)
    deform_compat.patch(fast=True)
    layer = {"in_channels": channels, "offset_groups": offset_groups, "out_channels": 1}
    call = random_conv(batch=1, size=512, stride=64, **layer)
    with ran_on("cpu", 2):
        forward = peak_bytes(lambda: run(call))
        training = peak_bytes(lambda: run(as_leaves(call)).sum().backward())
    assert forward < 1.4 * call.input.nbytes
    assert training - call.input.nbytes < 2 * 1.4 * call.input.nbytes


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_a_thin_cell_keeps_clear_of_its_neighbours(channels, use_threads):
    """A stride of 4 leaves columns that no sample reads, though a whole vector's load would."""
    use_threads(3)
    deform_compat.patch(fast=True)
    assert_matches_reference(random_conv(in_channels=channels, size=64, spread=30.0), "cpu")
    call = random_conv(in_channels=channels, kernel=1, padding=0, stride=4, size=32, spread=0.4)
    call = call._replace(offset=call.offset.abs())
    call.input[..., 2::4] = math.nan
    output, gradients = run_with_gradients(call)
    assert all(tensor.isfinite().all() for tensor in (output, *gradients))


@needs_torchvision_float16
def test_float16_takes_no_more_than_torchvision():
    call = random_conv(dtype=torch.float16, batch=1, in_channels=16, size=(16, 1024))
    stock_forward = peak_bytes(lambda: run(call, early_name))
    stock_training = peak_bytes(lambda: run_with_gradients(call, early_name))
    deform_compat.patch()
    with ran_on("cpu", 2):
        assert peak_bytes(lambda: run(call, early_name)) <= stock_forward
        assert peak_bytes(lambda: run_with_gradients(call, early_name)) <= stock_training
