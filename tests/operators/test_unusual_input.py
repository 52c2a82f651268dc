"""Calls that must work, in both modes and by every way in."""

import math

import numpy as np
import pytest
import torch
import torchvision
from torch.nn import functional

import deform_compat
from deform_compat.checking import reference
from deform_compat.checking.comparison import relative_error
from deform_compat.core.dtypes import HALF_DTYPES, dtype_name
from deform_compat.dispatch.routing import reasons
from deform_compat.operators.conv.call import ConvTensors
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.support.calls import (
    as_leaves,
    assert_matches_reference,
    assert_same_bits,
    ran_on,
    run,
    run_with_gradients,
    tolerance,
)
from tests.support.ways import attribute, each_swapped_way, each_way, early_name, own_backend

each_half = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=dtype_name)


def error_of(output, call):
    return relative_error(output, reference.expected_output(call))


@each_way
@pytest.mark.parametrize("mask", [True, False])
def test_a_nan_offset_spoils_only_the_outputs_that_use_it(way, backend, mask):
    call = random_conv(groups=2, offset_groups=2, mask=mask)
    call.offset[1, 19, 3, 4] = math.nan  # Channel 19 belongs to the second group.
    with ran_on(backend):
        output, gradients = run_with_gradients(call, way)
    spoilt = torch.zeros(call.output_shape, dtype=torch.bool)
    spoilt[1, 4:, 3, 4] = True
    assert torch.equal(output.isnan(), spoilt)
    assert error_of(output, call) <= tolerance(call)
    assert ConvTensors(*gradients).input.isfinite().all()


@each_way
def test_huge_offsets_are_outside_samples(way, backend):
    call = random_conv()
    call.offset[0, :6, 2, 2] = torch.tensor([math.inf, 0, -1e10, 2.0**31, 1e10, -math.inf])
    assert_matches_reference(call, backend, way)


@each_way
def test_bfloat16(way, backend):
    assert_matches_reference(random_conv(dtype=torch.bfloat16), own_backend(), way)


@each_way
def test_float16_is_accurate_on_a_wide_image(way, backend):
    call = random_conv(dtype=torch.float16, batch=1, size=(2, 1024))
    assert_matches_reference(call, own_backend(), way)


@each_way
def test_a_long_side_leaves_torchvisions_kernel(way, backend):
    call = random_conv(batch=1, in_channels=1, out_channels=1, size=(1, 65536))
    assert_matches_reference(call._replace(offset=call.offset * 0 + 0.3), own_backend(), way)


@each_swapped_way
def test_numpy_options_with_the_same_bytes_are_not_confused(way, backend):
    for padding, pair in ((np.int64(1), (1, 1)), (np.array([1, 0], np.int32), (1, 0))):
        call = random_conv(size=(9, 9), stride=(1, 3), padding=pair)  # Both give 3 columns.
        found = way(call.input, call.offset, call.weight, call.bias, (1, 3), padding, 1, call.mask)
        assert_same_bits(found, run(call, way))


@each_way
@each_half
def test_float32_offset_and_mask_with_a_half_input(way, backend, dtype):
    call = random_conv(dtype=dtype, offset_dtype=torch.float32)
    assert_matches_reference(call, own_backend(), way)


@each_way
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("mask", [True, False])
def test_an_offset_convolution_and_the_layer_under_autocast(way, backend, dtype, mask):
    call = as_leaves(random_conv(mask=mask))
    predictor = random_conv(out_channels=18).weight.requires_grad_()
    with torch.autocast("cpu"), ran_on(backend):
        offset = functional.conv2d(call.input, predictor, padding=1)
        call = call._replace(input=call.input.to(dtype), offset=offset)
        output = run(call, way)
    assert (offset.dtype, output.dtype) == (torch.bfloat16, dtype)
    assert error_of(output, call) <= tolerance(call)
    output.sum().backward()
    assert predictor.grad.abs().sum() > 0
    assert call.weight.grad.dtype == torch.float32


@each_way
def test_autocast_in_inference_mode(way, backend):
    call = random_conv()
    call = call._replace(offset=call.offset.bfloat16())
    with torch.inference_mode(), torch.autocast("cpu"), ran_on(backend):
        output = run(call, way)
    assert output.dtype == torch.float32
    assert error_of(output, call) <= tolerance(call)


@each_swapped_way
@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("kernel", "dilation"), [(3, 1), ((2, 4), 1), ((4, 3), (1, 2))])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_named_padding_is_that_of_conv2d(way, backend, padding, kernel, dilation):
    call = as_leaves(random_conv(kernel=kernel))
    expected = functional.conv2d(call.input, call.weight, call.bias, 1, padding, dilation)
    offset = torch.zeros(2, 2 * call.taps, *expected.shape[2:])
    with ran_on(backend):
        actual = way(call.input, offset, call.weight, call.bias, 1, padding, dilation)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual.sum(), call.input),
        torch.autograd.grad(expected.sum(), call.input),
    )


@each_swapped_way
def test_unbatched_tensors(way, backend):
    call = random_conv(batch=1)
    unbatched = call._replace(input=call.input[0], offset=call.offset[0], mask=call.mask[0])
    output, gradients = run_with_gradients(call, way)
    with ran_on(backend):
        actual = run_with_gradients(unbatched, way, grad=random_grad(call)[0])
    batched = ConvTensors(*gradients)
    expected = batched._replace(
        input=batched.input[0], offset=batched.offset[0], mask=batched.mask[0]
    )
    assert_same_bits(actual, (output[0], expected))


@pytest.mark.parametrize(
    ("batch", "side", "declines"),
    [(1, 1930, False), (1, 1931, True), (32, 342, True), (37, 342, False)],
)
def test_native_declines_what_overflows_32_bits(batch, side, declines):
    """The layer has 64 channels and 9 taps. torchvision takes a batch of 37 one image at a time."""
    call = random_conv(in_channels=64, mask=False)
    call = call._replace(
        input=torch.zeros(()).expand(batch, 64, side, side),
        offset=torch.zeros(()).expand(batch, 18, side, side),
    )
    assert bool(reasons("native", call)) == declines
    assert run(call, deform_compat.explain).backend == (own_backend() if declines else "native")


@each_way
@pytest.mark.parametrize("options", [{"batch": 0}, {"out_channels": 0}], ids=str)
def test_empty_outputs(way, backend, options):
    call = random_conv(**options)
    with ran_on(backend):
        output, gradients = run_with_gradients(call, way)
    assert output.shape == call.output_shape
    assert_same_bits(gradients, [torch.zeros_like(tensor) for tensor in call.tensors])


@each_way
@pytest.mark.parametrize(
    "options",
    [
        {"size": (1, 2), "kernel": 5, "padding": 2},
        {"size": 2, "stride": 2, "padding": 0},
        {"size": (0, 3), "padding": 2},
    ],
    ids=["smaller than the kernel", "truncating division", "no rows"],
)
def test_small_maps(way, backend, options):
    assert_matches_reference(random_conv(**options), backend, way)


@each_way
def test_channels_last_sliced_and_expanded_tensors(way, backend):
    call = random_conv()
    call = call._replace(
        input=call.input.to(memory_format=torch.channels_last),
        offset=call.offset.repeat_interleave(2, dim=3)[..., ::2],
        mask=call.mask[:1].expand_as(call.mask),
    )
    assert_matches_reference(call, backend, way, grad=torch.ones(()).expand(call.output_shape))


@each_way
def test_a_bias_of_four_dimensions(way, backend):
    call = random_conv()
    reshaped = call._replace(bias=call.bias.view(1, 8, 1, 1))
    output, gradients = run_with_gradients(call, way)
    with ran_on(backend):
        found_output, found_gradients = run_with_gradients(reshaped, way)
    assert_same_bits(found_output, output)
    expected_gradient = ConvTensors(*gradients).bias.view(1, 8, 1, 1)
    assert_same_bits(ConvTensors(*found_gradients).bias, expected_gradient)


@each_way
@pytest.mark.parametrize(
    "two", [2, [2, 2], np.int64(2), (np.int32(2), 2), np.array([2, 2])], ids=repr
)
def test_forms_of_a_pair(way, backend, two):
    call = random_conv(stride=2, padding=2, dilation=2)
    with ran_on(backend):
        actual = way(call.input, call.offset, call.weight, call.bias, two, two, two, call.mask)
    assert_same_bits(actual, run(call, way))


@pytest.mark.parametrize("way", [attribute, early_name])
def test_every_argument_as_a_keyword(way, backend):
    call = random_conv()
    with ran_on(backend):
        actual = way(**call.tensors._asdict(), stride=1, padding=1, dilation=1)
    assert_same_bits(actual, run(call))


@each_way
def test_the_output_may_be_changed_in_place(way, backend):
    call = as_leaves(random_conv())
    actual = torch.autograd.grad(run(call, way).relu_().sum(), call.tensors)
    torch.testing.assert_close(
        actual, torch.autograd.grad(run(call, way).relu().sum(), call.tensors)
    )


@each_way
def test_deterministic_mode_on_a_cpu(way, backend):
    torch.use_deterministic_algorithms(True)
    try:
        with ran_on(backend, 2):
            first = run_with_gradients(random_conv(), way)
            second = run_with_gradients(random_conv(), way)
        assert_same_bits(first, second)
    finally:
        torch.use_deterministic_algorithms(False)


@each_way
@pytest.mark.parametrize("size", [(2, 0), (0, 2), (0, 0)])
def test_a_padded_map_with_no_pixels_gives_torchvisions_result(way, backend, size):
    call = random_conv(size=size, padding=2)
    with ran_on(backend):
        found = run_with_gradients(call, way)
    deform_compat.unpatch()
    expected = run_with_gradients(call, torchvision.ops.deform_conv2d)
    torch.testing.assert_close(found, expected)
