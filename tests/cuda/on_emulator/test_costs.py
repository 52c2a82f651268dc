"""Counts that must stay near the least that a layer needs. They say nothing about time."""

import pytest
import torch

from deform_compat.cuda import conv, conv_plans
from deform_compat.operators.conv.samples import random_conv
from tests.cuda import costs
from tests.cuda.on_emulator import HAS_TENSOR_CORES, ON_EMULATOR
from tests.support.processes import slow

pytestmark = ON_EMULATOR


def test_the_least_counts_only_the_corners_in_the_image():
    y = torch.tensor([0.5, -0.5, -0.5, 2.5, 3.5])
    x = torch.tensor([0.5, 0.5, 3.5, 1.0, 1.0])
    assert costs.corners_inside((y, x), sides=(3, 4)) == 4 + 2 + 1 + 2 + 0


@pytest.mark.parametrize("layer", ["conv/fairmot-64", slow("conv/96-channels")])
def test_a_float32_forward_has_no_bank_conflict(gpu, layer):
    passes = costs.count(gpu, layer, torch.float32)["conv_forward"].passes
    assert passes.paid == passes.least > 0


@pytest.mark.skipif(not HAS_TENSOR_CORES, reason="a GPU without tensor cores has other tiles")
@pytest.mark.parametrize(
    ("layer", "most"), [("conv/fairmot-64", 1.2), slow("conv/bevformer-256", 3.2)]
)
def test_the_backward_reads_little_more_than_it_must(gpu, layer, most):
    backward = costs.count(gpu, layer, torch.float16)["conv_backward"]
    assert 1 < backward.totals()["Bytes read"].ratio < most


@pytest.mark.parametrize("layer", ["attention/deformable-detr-decoder", "aggregate/56x56"])
def test_samples_and_their_gradients_move_in_whole_sectors(gpu, layer):
    forward, backward = costs.count(gpu, layer, torch.float16).values()
    assert forward.read["image"].ratio == pytest.approx(1, abs=0.02)
    assert backward.written["image"].ratio == pytest.approx(1, abs=0.02)
    assert backward.atomics.ratio == pytest.approx(1, abs=0.02)


@pytest.mark.each_triton
def test_planes_are_read_and_written_in_whole_sectors(gpu, monkeypatch):
    """Triton's releases differ in how they share out a tile whose neighbours they cannot see."""
    monkeypatch.setattr(conv_plans, "_FULL_GPU", 1)
    gpu.counts_costs = True
    call = random_conv(in_channels=16, out_channels=16, size=8, dtype=torch.float16)
    output = conv.BACKEND.forward(call)
    conv.BACKEND.backward(call, output, wanted=["input"])
    traffic = {finished.kernel: finished.traffic for finished in gpu.launches}
    sectors = output.nbytes // costs.SECTOR_BYTES
    assert traffic["copy_from_planes"]["planes"].loaded_sectors == sectors
    assert traffic["conv_forward"]["output"].stored_sectors == sectors
    assert traffic["copy_to_planes"]["planes"].stored_sectors == sectors
