"""The convolution in one and three dimensions, beside what torch itself can compute."""

import itertools

import pytest
import torch
from torch.nn import functional

import deform_compat
from deform_compat import testing
from deform_compat.operators.conv import CONV1D, CONV3D
from tests.dispatch.entries import func_vjp
from tests.support.calls import (
    as_leaves,
    assert_matches_reference,
    assert_same_bits,
    ran_on,
    run,
    run_with_gradients,
)
from tests.support.memory import peak_bytes

each_rank = pytest.mark.parametrize("operator", [CONV1D, CONV3D], ids=["conv1d", "conv3d"])
WINDOW = {"kernel": (2, 3, 1), "stride": (1, 2, 1), "padding": (1, 2, 0), "dilation": (2, 1, 3)}


def by_grid_sample(input, offset, weight, bias, stride, padding, dilation, mask):
    """The 3-D convolution, for one weight group and one offset group."""
    size = torch.tensor(input.shape[2:])
    lines = [torch.arange(length) for length in offset.shape[2:]]
    outputs = torch.stack(torch.meshgrid(*lines, indexing="ij"), -1)
    places_in_kernel = itertools.product(*[range(side) for side in weight.shape[2:]])
    total = bias.view(-1, 1, 1, 1)
    for tap, place in enumerate(places_in_kernel):
        start = torch.tensor(place) * torch.tensor(dilation) - torch.tensor(padding)
        moved = offset[:, 3 * tap : 3 * tap + 3].movedim(1, -1)
        position = outputs * torch.tensor(stride) + start + moved
        grid = ((2 * position + 1) / size - 1).flip(-1)  # From -1 to 1, as (x, y, z).
        samples = functional.grid_sample(input, grid, align_corners=False) * mask[:, [tap]]
        total = total + torch.einsum("oc,nc...->no...", weight[(..., *place)], samples)
    return total


@pytest.mark.parametrize("function", [deform_compat.deform_conv3d, testing.reference_conv3d])
def test_a_volume_is_sampled_as_grid_sample_does(function):
    call = CONV3D.sample(dtype=torch.float64, size=(4, 5, 6), **WINDOW)
    expected = run_with_gradients(call, by_grid_sample)
    torch.testing.assert_close(run_with_gradients(call, function), expected)


@pytest.mark.parametrize("function", [deform_compat.deform_conv1d, testing.reference_conv1d])
def test_a_line_is_sampled_as_grid_sample_does(function):
    def as_a_volume(input, offset, weight, bias, stride, padding, dilation, mask):
        offset = functional.pad(offset.unsqueeze(2), (0, 0, 2, 0)).flatten(1, 2)
        output = by_grid_sample(
            input=input[:, :, None, None],
            offset=offset[:, :, None, None],
            weight=weight[:, :, None, None],
            bias=bias,
            stride=(1, 1, *stride),
            padding=(0, 0, *padding),
            dilation=(1, 1, *dilation),
            mask=mask[:, :, None, None],
        )
        return output.flatten(2)

    call = CONV1D.sample(dtype=torch.float64, stride=2, dilation=3)
    expected = run_with_gradients(call, as_a_volume)
    torch.testing.assert_close(run_with_gradients(call, function), expected)


@each_rank
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid", 2])
def test_zero_offsets_give_the_ordinary_convolution(operator, padding):
    call = operator.sample(kernel=2, groups=2)
    input, weight, bias = call.input, call.weight, call.bias
    ordinary = {1: functional.conv1d, 3: functional.conv3d}[operator.rank]
    expected = ordinary(input, weight, bias, padding=padding, groups=2)
    offset = torch.zeros(2, operator.rank * 2**operator.rank, *expected.shape[2:])
    function = getattr(deform_compat, operator.name)
    with ran_on("cpu", 2):
        torch.testing.assert_close(function(input, offset, weight, bias, padding=padding), expected)
        unbatched = function(input[0], offset[0], weight, bias, padding=padding)
    torch.testing.assert_close(unbatched, expected[0])


def test_a_line_runs_on_torchvisions_kernel_too():
    deform_compat.patch(backend="native")
    assert_matches_reference(CONV1D.sample(stride=2, dilation=3), "native")


@each_rank
def test_second_derivatives(operator):
    small = {"batch": 1, "size": 2, "kernel": 2, "in_channels": 1, "out_channels": 1}
    call = as_leaves(operator.sample(dtype=torch.float64, **small))
    check = torch.autograd.gradgradcheck
    assert check(lambda *tensors: run(call.with_tensors(tensors)), call.tensors, fast_mode=True)


@each_rank
def test_autocast_keeps_a_half_input_and_float32_offsets(operator):
    call = operator.sample()
    half = call._replace(input=call.input.bfloat16())
    with torch.autocast("cpu"):
        output = run(half)
    expected = run(half._replace(weight=call.weight.bfloat16(), bias=call.bias.bfloat16()))
    assert_same_bits(output, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: call._replace(offset=call.offset[:, :54]), "multiple of 81 channels"),
        (lambda call: call._replace(mask=call.mask[:, :, 1:]), "depth and height and width"),
        (lambda call: call._replace(weight=call.weight[:, :, 0]), "weight must have 5 dimensions"),
        (lambda call: call._replace(window=call.window._replace(stride=(1, 1))), "depth, height"),
    ],
)
def test_a_bad_volume_is_refused(change, message):
    before = deform_compat.stats()
    with pytest.raises(RuntimeError, match=message):
        run(change(CONV3D.sample()))
    assert deform_compat.stats() == before


def test_a_large_volume_is_verified_in_crops():
    deform_compat.patch(verify=True)
    with ran_on("cpu"):
        run_with_gradients(CONV3D.sample(batch=1, size=(12, 30, 20), kernel=2))


def test_memory_follows_the_arguments_and_not_the_columns():
    call = CONV3D.sample(batch=1, size=(6, 24, 24), in_channels=64, out_channels=64)
    argument_bytes = sum(tensor.nbytes for tensor in call.tensors)
    column_bytes = call.input.nbytes * call.taps
    assert peak_bytes(lambda: run(call)) < 4 * argument_bytes < column_bytes / 2


@pytest.mark.parametrize("size", [(0, 2, 2), (2, 0, 2), (2, 2, 0)])
def test_a_volume_with_no_voxels_has_a_decomposition(size):
    call = CONV3D.sample(size=size, kernel=1, padding=1)
    with ran_on("portable"):
        output = func_vjp(call)
    assert torch.equal(output, call.bias.view(-1, 1, 1, 1).expand(call.output_shape))
