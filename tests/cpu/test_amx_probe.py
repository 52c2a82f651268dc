"""bfloat16 on AMX proves itself at first use, on the real unit or on the emulator."""

import pytest
import torch

import deform_compat
from deform_compat.cpu.amx_probe import amx_calls
from deform_compat.cpu.library import Library
from deform_compat.cpu.plan import Method
from deform_compat.operators.conv import CONV, CONV1D
from tests.support.calls import assert_matches_reference, ran_on, run

pytestmark = [
    pytest.mark.usefixtures("_fresh_probes"),
    pytest.mark.filterwarnings("error:deform_compat"),
]


@pytest.fixture
def after_each_amx_forward(amx, monkeypatch):
    """Has a function called with the output of each forward that ran on AMX."""
    deform_compat.patch(fast=True)
    real_run = Library.run

    def register(function):
        def run_stage(kernel, stage, job, dtype):
            real_run(kernel, stage, job, dtype)
            if stage == "conv_forward" and job.method == Method.PAIRS_ON_AMX:
                function(job.tensors["output"])

        monkeypatch.setattr(Library, "run", run_stage)

    return register


def test_a_sound_unit_is_probed_once_and_only_for_bfloat16(amx, after_each_amx_forward):
    outputs = []
    after_each_amx_forward(outputs.append)
    assert_matches_reference(CONV.sample(dtype=torch.float16), "cpu")
    assert not outputs
    for channels in (8, 16):
        assert_matches_reference(CONV.sample(in_channels=channels, dtype=torch.bfloat16), "cpu")
    assert len(outputs) == len(amx_calls()) + 2
    if amx is not None:
        assert amx.products > 0


@pytest.mark.parametrize("operator", [CONV, CONV1D], ids=lambda operator: operator.short_name)
def test_a_faulty_unit_gets_no_call(after_each_amx_forward, operator):
    # It is as if only the first panel's outputs were stored.
    after_each_amx_forward(lambda output: output[:, 32:].zero_())
    call = operator.sample(out_channels=64, dtype=torch.bfloat16)
    with pytest.warns(RuntimeWarning, match="failed its probe for bfloat16 on AMX: output is off"):
        assert_matches_reference(call, "portable")
    with ran_on("cpu"):
        run(operator.sample(out_channels=64))
