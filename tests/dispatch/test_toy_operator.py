"""An operator with no window, no image and an integer tensor, defined in this file alone."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import NamedTuple

import pytest
import torch

import deform_compat
from deform_compat import names
from deform_compat.core.arguments import check_dtypes
from deform_compat.cuda import requirements
from deform_compat.dispatch.functions import FUNCTIONS, public
from deform_compat.dispatch.path import run
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import OPERATORS, Operator, Role
from deform_compat.operators.draw import Draw
from deform_compat.testing import assert_matches_reference
from tests.support.calls import as_leaves, ran_on
from tests.support.faults import plant


class PickTensors(NamedTuple):
    rows: torch.Tensor
    index: torch.Tensor
    share: torch.Tensor


class PickOptions(NamedTuple):
    power: int


class PickCall(NamedTuple):
    """``rows[index] * share ** power``."""

    rows: torch.Tensor
    index: torch.Tensor
    share: torch.Tensor
    power: int
    fast: bool = True
    training: bool = False

    operator = property(lambda self: OPERATORS["pick"])
    input = property(lambda self: self.rows)
    tensors = property(lambda self: PickTensors(self.rows, self.index, self.share))
    output_shape = property(lambda self: (self.index.shape[0], self.rows.shape[1]))

    def with_tensors(self, tensors):
        return PickCall(*tensors, self.power, self.fast, self.training)


class Pick(Operator):
    name = short_name = "pick"
    roles = {"rows": Role.DATA, "index": Role.INDEX, "share": Role.COORDINATE}  # noqa: RUF012
    option_schema = {"power": "int"}  # noqa: RUF012

    def validate(self, tensors, options, sizes=True):
        rows, index, share = tensors
        check_dtypes(("rows", "share"), (rows, share))
        if index.dtype != torch.int64 or (sizes and index.shape != share.shape):
            raise RuntimeError("index must be int64, with the shape of share")
        return PickCall(rows, index, share, options.power, fast=True, training=False)

    def tensors_of(self, call):
        return PickTensors(call.rows, call.index, call.share)

    def options_of(self, call):
        return PickOptions(call.power)

    def reference(self, call):
        return torch.stack([call.rows[i] * s**call.power for i, s in zip(call.index, call.share)])

    def decomposition(self, call):
        return (call.rows[call.index] * call.share[:, None] ** call.power).to(call.rows.dtype)

    def sample(self, dtype=torch.float32):
        draw = Draw(0, "cpu")
        tensors = PickTensors(draw((4, 3), dtype), torch.tensor([3, 0, 3]), draw((3,), dtype))
        return self.validate(tensors, PickOptions(power=2))

    def flops(self, call):
        return call.output_shape[0] * call.output_shape[1]


class PortablePick(Backend):
    name = "portable"

    def forward(self, call):
        return call.operator.decomposition(call)

    def backward(self, call, grad, wanted):
        rows, index, share = call.tensors
        power = call.power
        spread = (grad * share[:, None] ** power).to(rows.dtype)
        slope = (grad * rows[index]).sum(dim=1) * power * share ** (power - 1)
        return {"rows": torch.zeros_like(rows).index_add_(0, index, spread), "share": slope}


@pytest.fixture(scope="module")
def pick():
    operator = Pick(PickTensors, PickOptions)
    module = module_from_spec(ModuleSpec("deform_compat.portable.pick", None))
    module.BACKEND = PortablePick()
    sys.modules[module.__name__] = module  # in place of a file in that folder

    @public(operator)
    def pick(rows, index, share, *, power=2):
        return run(operator, PickTensors(rows, index, share), PickOptions(power))

    yield pick
    del FUNCTIONS[pick], OPERATORS["pick"], sys.modules[module.__name__]


@pytest.fixture
def call(pick):
    deform_compat.patch()
    return as_leaves(OPERATORS["pick"].sample())


def test_it_is_routed_counted_and_differentiated(pick, call):
    assert_matches_reference(pick, *call.tensors)
    assert deform_compat.stats() == {"portable": 1}
    deform_compat.patch(backend="cpu")
    with pytest.raises(RuntimeError, match="cpu declined: it has no pick"):
        pick(*call.tensors)


def test_it_has_second_derivatives(pick):
    call = as_leaves(OPERATORS["pick"].sample(torch.float64))
    assert torch.autograd.gradgradcheck(pick, call.tensors)


def test_autocast_widens_coordinates_and_leaves_integers(pick, call):
    with torch.autocast("cpu"), ran_on("portable"):
        output = pick(call.rows, call.index, call.share.bfloat16())
    torch.testing.assert_close(output, pick(call.rows, call.index, call.share.bfloat16().float()))


def test_it_compiles_whole(pick, call):
    compiled = torch.compile(pick, backend="aot_eager", fullgraph=True)
    with ran_on("portable"):
        output = compiled(*call.tensors)
    found, expected = (
        torch.autograd.grad(result.sum(), (call.rows, call.share))
        for result in (output, call.operator.reference(call))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("result", "name"), [("output", "output"), (2, "grad_share")])
def test_it_is_verified(pick, call, monkeypatch, result, name):
    deform_compat.patch(verify=True)
    pick(*call.tensors, power=3)
    plant(monkeypatch, "pick", "portable", result)
    with pytest.raises(AssertionError, match=f"{name} is off by 0.05"):
        pick(*call.tensors)


def test_it_is_explained_and_leaves_triton_alone(pick, call, monkeypatch):
    assert deform_compat.explain(*call.tensors).backend == "portable"
    before = requirements.triton_problem()
    monkeypatch.setattr(names, "OPERATORS", (*names.OPERATORS, "pick"))
    assert requirements.triton_problem.__wrapped__() == before
