"""What needs no stand-in device, and so runs on every version of torch."""

import sys

import pytest
import torch

import deform_compat
from deform_compat.checking.comparison import measure
from deform_compat.npu.conv import NpuConv
from deform_compat.npu.mx_driving.attention import MxDrivingAttention
from deform_compat.npu.mx_driving.conv import MxDrivingConv
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.conv.samples import random_conv
from tests.npu import mx_driving
from tests.npu.emulator import BACKWARD, FORWARD, GENERATIONS, Emulator
from tests.support.calls import run

without_torch_npu = pytest.mark.skipif("torch_npu" in sys.modules, reason="torch_npu is loaded")


def assert_right_on_a_miniature(backend, call):
    differences = measure(backend, backend.probe_layer(call).call(torch.device("cpu")))
    assert len(differences) == 6
    assert [str(difference) for difference in differences if not difference.ok] == []


@without_torch_npu
@pytest.mark.parametrize("backend", ["npu", "mx_driving"])
def test_tensors_elsewhere_get_a_reason_and_nothing_is_imported(backend, tmp_path, monkeypatch):
    for package in ("torch_npu", "mx_driving"):
        (tmp_path / f"{package}.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    deform_compat.patch(backend=backend)
    with pytest.raises(RuntimeError, match="it runs on npu, and the tensors are on cpu"):
        run(random_conv())
    assert not {"torch_npu", "mx_driving"} & set(sys.modules)


@without_torch_npu
@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_npu_back_end_over_the_emulator_on_cpu_tensors(generation):
    emulator = Emulator(generation)
    call = random_conv(kernel=(2, 3), stride=(2, 1), padding=(0, 2), groups=2, offset_groups=4)
    with emulator.registered("CPU", emulator.forward, emulator.backward):
        assert_right_on_a_miniature(NpuConv(), call)
    assert emulator.launches == [FORWARD, BACKWARD]


def test_the_mx_driving_back_end_over_its_stand_in_on_cpu_tensors(monkeypatch):
    module = mx_driving.pretend_imported(monkeypatch)
    assert_right_on_a_miniature(MxDrivingConv(), random_conv(in_channels=256, out_channels=64))
    assert len(module.launches) == 2


def test_mx_drivings_attention_over_its_stand_in_on_cpu_tensors(monkeypatch):
    module = mx_driving.pretend_imported(monkeypatch)
    differences = measure(MxDrivingAttention(), random_attention(depth=8))
    assert [difference.ok for difference in differences] == [True] * 4
    assert len(module.launches) == 2
