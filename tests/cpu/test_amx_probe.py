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
        self.products = 0
        self.is_faulty = False
        real_run = Library.run

        def plan(problem, preferred=Method.COLUMNS):
            self._is_planned = forward_plan(problem, preferred).method == Method.PAIRS_ON_AMX
            return forward_plan(problem)

        def run_stage(kernel, stage, job, dtype):
            real_run(kernel, stage, job, dtype)
            if stage == "conv_forward" and self._is_planned:
                self.products += 1
                if self.is_faulty:
                    job.tensors["output"][:, 32:] = 0  # Only the first panel's outputs are stored.

        monkeypatch.setattr(conv, "bfloat16_method", lambda kernel: Method.PAIRS_ON_AMX)
        monkeypatch.setattr(conv, "forward_plan", plan)
        monkeypatch.setattr(Library, "run", run_stage)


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


@pytest.mark.parametrize("operator", [CONV, CONV1D], ids=lambda operator: operator.short_name)
def test_a_faulty_unit_gets_no_call(amx, operator):
    amx.is_faulty = True
    call = operator.sample(out_channels=64, dtype=torch.bfloat16)
    with pytest.warns(RuntimeWarning, match="failed its probe for bfloat16 on AMX: output is off"):
        assert_matches_reference(call, "portable")
    with ran_on("cpu"):
        run(operator.sample(out_channels=64))
