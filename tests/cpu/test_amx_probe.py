"""bfloat16 on AMX proves itself at first use. The ordinary product stands in for the unit."""

import pytest
import torch

import deform_compat
from deform_compat.cpu import conv
from deform_compat.cpu.amx_probe import amx_calls
from deform_compat.cpu.library import Library
from deform_compat.cpu.plan import Method, forward_plan
from deform_compat.operators.conv import CONV, CONV1D
from tests.support.calls import assert_matches_reference, ran_on, run

pytestmark = [
    pytest.mark.usefixtures("_fresh_probes"),
    pytest.mark.filterwarnings("error:deform_compat"),
]


class StandInAmx:
    def __init__(self, monkeypatch):
        self.products, self.is_faulty = 0, False
        real_run = Library.run

        def plan(layer, preferred=Method.COLUMNS):
            self._is_planned = forward_plan(layer, preferred).method == Method.PAIRS_ON_AMX
            return forward_plan(layer)

        def run_step(kernel, step, job, dtype):
            real_run(kernel, step, job, dtype)
            if step == "conv_forward" and self._is_planned:
                self.products += 1
                if self.is_faulty:
                    job._alive["output"][:, 32:] = 0  # only the first block of outputs is stored

        monkeypatch.setattr(conv, "bfloat16_method", lambda kernel: Method.PAIRS_ON_AMX)
        monkeypatch.setattr(conv, "forward_plan", plan)
        monkeypatch.setattr(Library, "run", run_step)


@pytest.fixture
def amx(monkeypatch):
    deform_compat.patch(fast=True)
    return StandInAmx(monkeypatch)


def test_a_sound_unit_is_probed_once_and_only_for_bfloat16(amx):
    assert_matches_reference(CONV.sample(dtype=torch.float16), "cpu")
    assert amx.products == 0
    for channels in (8, 16):
        assert_matches_reference(CONV.sample(in_channels=channels, dtype=torch.bfloat16), "cpu")
    assert amx.products == len(amx_calls()) + 2


@pytest.mark.parametrize("operator", [CONV, CONV1D], ids=lambda one: one.short_name)
def test_a_faulty_unit_gets_no_call(amx, operator):
    amx.is_faulty = True
    call = operator.sample(out_channels=64, dtype=torch.bfloat16)
    with pytest.warns(RuntimeWarning, match="failed its probe for bfloat16 on AMX: output is off"):
        assert_matches_reference(call, "portable")
    with ran_on("cpu"):
        run(operator.sample(out_channels=64))
