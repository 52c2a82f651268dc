"""The time that the report's share is taken of."""

import atexit
import re

import deform_compat
from deform_compat.operators.conv.samples import random_conv
from deform_compat.report import ledger, process, program
from tests.support.calls import ran_on, run


def test_it_starts_at_the_first_deformable_call(monkeypatch, capfd):
    now = 0.0
    monkeypatch.setattr(process, "perf_counter", lambda: now)
    monkeypatch.setattr(process, "_first_call", None)
    monkeypatch.setattr(process, "_has_printed", False)
    monkeypatch.setattr(process, "arm", lambda: None)
    monkeypatch.setattr(program, "is_worker", lambda: False)
    monkeypatch.setattr(atexit, "register", lambda function: function)
    monkeypatch.setattr(ledger, "layers", {})
    deform_compat.patch(report=True)
    with ran_on("native", 2):
        now += 500  # loading the data, say
        run(random_conv())
        now += 3
        run(random_conv())
    now += 4
    process._print()
    assert float(re.search(r"of (\S+) s since the first", capfd.readouterr().err)[1]) == 7
