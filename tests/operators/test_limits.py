"""Sizes past the stated limits are refused at once, and those at the limits are right."""

import pytest
import torch
from torch.nn import functional

import deform_compat
from deform_compat.checking.comparison import relative_error
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import as_leaves, assert_matches_reference, ran_on, run
from tests.support.ways import each_way, own_backend


def unallocated(*shape):
    return torch.zeros(()).expand(shape)


@each_way
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"padding": 2**28}, "height with its padding .* at most 536870912"),
        ({"stride": 2**31}, "stride must be .* at most 2147483647"),
        ({"kernel": 5, "dilation": 2**28}, r"dilation \* \(kernel size - 1\) .* at most 536870912"),
        ({"width": 2**29}, "width with its padding .* at most 536870912"),
        ({"channels": 2**30}, "channels must be .* at most 536870912"),
    ],
)
def test_a_convolution_past_a_limit(way, backend, changes, message):
    options = {"padding": 1, **changes}
    channels = options.pop("channels", 4)
    width = options.pop("width", 8)
    kernel = options.pop("kernel", 3)
    input = unallocated(1, channels, 8, width)
    offset = unallocated(1, 2 * kernel * kernel, 8, width)
    weight = unallocated(4, channels, kernel, kernel)
    with pytest.raises(RuntimeError, match=message):
        way(input, offset, weight, **options)
    assert deform_compat.stats() == {}


def test_an_aggregation_past_a_limit():
    tensors = random_aggregate().tensors
    with pytest.raises(RuntimeError, match="at most 536870912"):
        deform_compat.deform_aggregate(*tensors, kernel_size=3, padding=2**29, dilation=2**29)


@pytest.mark.parametrize("make", [random_conv, random_aggregate])
@pytest.mark.parametrize("name", ["cpu", "portable"])
def test_the_largest_window_is_right(make, name):
    name = own_backend() if name == "cpu" else name
    deform_compat.patch(backend=name)
    assert_matches_reference(make(padding=2**28 - 5, dilation=2**28 - 5), name)


@pytest.mark.parametrize(
    ("options", "native_takes_it"),
    [
        ({"size": (1, 2**22 + 9), "kernel": (1, 3), "stride": 2**16 + 1}, False),
        ({"size": 257, "kernel": 257}, True),
        ({"size": 1, "kernel": 1, "in_channels": 2**20 + 1}, True),
    ],
    ids=["long signal", "large kernel", "many channels"],
)
def test_sizes_that_torchvision_runs(backend, options, native_takes_it):
    """At offsets of a half, a deformable convolution is the mean of four ordinary ones."""
    options = {"batch": 1, "in_channels": 1, "out_channels": 1, "padding": 0, **options}
    call = as_leaves(random_conv(mask=False, **options))
    call = call._replace(offset=torch.full_like(call.offset, 0.5))
    image = functional.avg_pool2d(functional.pad(call.input.double(), (0, 1, 0, 1)), 2, 1)
    expected = torch.conv2d(image, call.weight.double(), call.bias.double(), call.window.stride)
    with ran_on("native" if backend == "native" and native_takes_it else own_backend(call)):
        output = run(call)
    leaves = call.input, call.weight
    found = (output, *torch.autograd.grad(output.sum(), leaves))
    wanted = (expected, *torch.autograd.grad(expected.sum(), leaves))
    for result, true_result in zip(found, wanted):
        assert relative_error(result, true_result) < 1e-4  # The sums have up to a million terms.
