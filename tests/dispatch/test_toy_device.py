"""A device with its own back end, added by the steps in docs/internals/adding.md alone."""

import json

import pytest

import deform_compat
from deform_compat import names
from deform_compat.cli import check_rows
from deform_compat.cli.main import main
from deform_compat.core.device import device_named
from deform_compat.dispatch import routing
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import assert_matches_reference
from tests.support.parity.suite import AggregateParity

pytestmark = pytest.mark.stand_in("gadget")

DESCRIPTOR = """
from deform_compat.core.device import Device

class Gadget(Device):
    order, packages = ("toy", "portable"), ("pytest",)
"""
AGGREGATE = """
import torch
from deform_compat.core.differentiation import own_autograd
from deform_compat.operators.backend import Backend
from deform_compat.operators.calls import by_name, converted

class ToyAggregate(Backend):
    name = "toy"

    def reasons(self, call):
        return ["it takes no 7x7 kernel"] if call.taps == 49 else []

    def forward(self, call):
        return call.operator.decomposition(call)

    def backward(self, call, grad, wanted):
        with own_autograd():
            call = converted(call, lambda tensor: tensor.detach().requires_grad_())
            found = torch.autograd.grad(self.forward(call), call.tensors, grad)
        return dict(zip(by_name(call), found))

BACKEND = ToyAggregate()
"""


@pytest.fixture(autouse=True)
def _added(tmp_path, monkeypatch, _fresh_probes):
    (tmp_path / "toy").mkdir()
    for name, text in (("__init__", ""), ("device", DESCRIPTOR), ("aggregate", AGGREGATE)):
        (tmp_path / "toy" / f"{name}.py").write_text(text)
    monkeypatch.setattr(deform_compat, "__path__", [*deform_compat.__path__, str(tmp_path)])
    monkeypatch.setitem(names.BACKENDS, "toy", "toy.{}")
    monkeypatch.setitem(names.DEVICES, "gadget", "toy.device:Gadget")
    forget = (device_named.cache_clear, routing.candidates.cache_clear)  # as in a new process
    [clear() for clear in forget]
    yield
    [clear() for clear in forget]


class TestParity(AggregateParity):
    backend, device = "toy", "gadget"
    dtypes = AggregateParity.dtypes[:1]

    @pytest.fixture(autouse=True)
    def _forced(self, _added, _unpatched):
        deform_compat.patch(backend=self.backend)

    test_a_nan_offset_spoils_only_its_own_outputs = None  # autograd spreads the NaN to the input


def test_what_it_declines_or_lacks_goes_to_portable():
    assert_matches_reference(random_aggregate(device="gadget", kernel=7, padding=3), "portable")
    assert_matches_reference(random_conv(device="gadget"), "portable")


def test_check_and_info_know_it(monkeypatch, capsys):
    monkeypatch.setattr(check_rows, "FLOAT_DTYPES", check_rows.FLOAT_DTYPES[:1])
    for operator in check_rows.FUNCTIONS.values():
        monkeypatch.setattr(operator, "cases", {})
    status = main(["check", "--device", "gadget", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (status, report["ok"]) == (0, True), [row["failures"] for row in report["rows"]]
    assert [row["status"] for row in report["rows"] if row["backend"] == "toy"] == ["ok"]
    assert "pytest" in report["versions"]
    assert main(["info"]) == 0
    assert "gadget:0, deform_aggregate\n    float32: runs on toy" in capsys.readouterr().out
