"""Sizes past the stated limits are refused at once, and those at the limits are right."""

import pytest
import torch

import deform_compat
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.conv.samples import random_conv
from tests.semantics.ways import each_way, own_backend
from tests.support.calls import assert_matches_reference


def unallocated(*shape):
    return torch.zeros(()).expand(shape)


@each_way
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"padding": 2**25 + 1, "dilation": 2**25 + 1}, "dilation must be .* at most 65536"),
        ({"padding": 2**16 + 1}, "padding must be .* at most 65536"),
        ({"stride": 2**16 + 1}, "stride must be .* at most 65536"),
        ({"kernel": 5, "dilation": 2**16}, r"dilation \* \(kernel size - 1\) .* at most 131072"),
        ({"kernel": 257}, "height times its width .* at most 65536"),
        ({"width": 2**22 + 1}, "width must be .* at most 4194304"),
        ({"channels": 2**30}, "channels must be .* at most 1048576"),
    ],
)
def test_a_convolution_past_a_limit(way, backend, changes, message):
    changes = dict(changes)
    channels, width, k = (
        changes.pop("channels", 4),
        changes.pop("width", 8),
        changes.pop("kernel", 3),
    )
    input, offset = unallocated(1, channels, 8, width), unallocated(1, 2 * k * k, 8, width)
    with pytest.raises(RuntimeError, match=message):
        way(input, offset, unallocated(4, channels, k, k), **{"padding": 1, **changes})
    assert deform_compat.stats() == {}


def test_an_aggregation_past_a_limit():
    tensors = random_aggregate().tensors
    with pytest.raises(RuntimeError, match="at most 65536"):
        deform_compat.deform_aggregate(*tensors, kernel_size=3, padding=2**25, dilation=2**25)


@pytest.mark.parametrize("make", [random_conv, random_aggregate])
@pytest.mark.parametrize("name", ["cpu", "portable"])
def test_the_largest_window_is_right(make, name):
    name = own_backend() if name == "cpu" else name
    deform_compat.patch(backend=name)
    assert_matches_reference(make(padding=2**16, dilation=2**16), name)
