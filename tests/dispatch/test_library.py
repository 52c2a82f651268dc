"""torch's own check of each dispatcher operator: its schema, autograd, fake tensors and AOT."""

import pytest
import torch

import deform_compat
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.native import torchvision_op
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.conv import CONV, CONV1D, CONV3D
from deform_compat.operators.draw import random_grad
from tests.support.calls import as_leaves, has_gradient

pytestmark = pytest.mark.skipif(
    not hasattr(torch.library, "opcheck"), reason="this torch has no opcheck"
)

LAYERS = [pytest.param(operator, {}, id=operator.short_name) for operator in FUNCTIONS.values()]
LAYERS += [
    pytest.param(operator, {"mask": False, "bias": False}, id=f"bare {operator.short_name}")
    for operator in (CONV, CONV1D, CONV3D)
]
_UNUSUAL = {"kernel": (3, 5), "stride": (2, 1), "offset_scale": 1.5, "remove_center": True}
LAYERS.append(pytest.param(AGGREGATE, _UNUSUAL, id="unusual aggregate"))


def assert_passes_opcheck(overload, arguments):
    assert set(torch.library.opcheck(overload, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("operator", "options"), LAYERS)
def test_the_forward(operator, options):
    call = as_leaves(operator.sample(**options))
    assert_passes_opcheck(operator.overload, (*call.tensors, *operator.options_of(call)))


@pytest.mark.parametrize(("operator", "options"), LAYERS)
def test_the_backward(operator, options):
    call = operator.sample(**options)
    arguments = (random_grad(call), has_gradient(call), *call.tensors, *operator.options_of(call))
    assert_passes_opcheck(operator.backward_overload, arguments)


@pytest.mark.parametrize("fast", [False, True])
def test_torchvisions_operator_with_our_kernels(fast):
    deform_compat.patch(fast=fast)
    arguments = torchvision_op.arguments_of(as_leaves(CONV.sample()))
    assert_passes_opcheck(torchvision_op.overload(torchvision_op.FORWARD), arguments)
    assert deform_compat.stats()


@pytest.mark.parametrize("operator", FUNCTIONS.values(), ids=lambda operator: operator.short_name)
def test_the_schema_lists_the_fields_of_the_records(operator):
    assert operator.names == operator.tensors_type._fields
    assert operator.option_names == operator.options_type._fields
