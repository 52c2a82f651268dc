"""``assert_model_matches``, and the reference as a back end."""

import copy
import dataclasses
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import deform_compat
from deform_compat.checking.reference import expected_output
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.dispatch.routing import candidates
from deform_compat.names import DEVICES
from deform_compat.settings import state
from deform_compat.testing import assert_model_matches
from tests.extensions.conftest import ops as ops
from tests.extensions.conftest import supplied as supplied
from tests.extensions.helpers import randomised
from tests.support.calls import assert_matches_reference, assert_same_bits
from tests.support.faults import FAULTS
from tests.support.networks import AttentionBlock, ConvBlock


@dataclasses.dataclass
class Result:
    maps: list
    extra: object


class Detector(nn.Module):
    """Uses every random state, moves its buffers, and writes into its arguments."""

    def __init__(self, block):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.2))
        self.neck = nn.Sequential(nn.Identity(), block(4), block(4))
        self.unused = nn.Linear(1, 1)

    def forward(self, batch, *, targets):
        targets.pop().boxes.add_(1)
        maps = self.stem(batch["image"].mul_(2)) * (1 + random.random() + np.random.rand())
        maps = checkpoint(self.neck, maps, use_reentrant=True)
        scores = maps.mean((2, 3)).masked_fill(
            torch.tensor([True, False, False, False]), -torch.inf
        )
        return Result([maps], SimpleNamespace(scores=scores, best=scores.argmax(1), name="cat"))


def check(model):
    image, targets = torch.randn(2, 3, 6, 7, requires_grad=True), [SimpleNamespace()]
    targets[0].boxes = torch.zeros(4)
    assert_model_matches(model, {"image": image}, targets=targets)
    assert (image.grad, targets[0].boxes.tolist()) == (None, [0] * 4)


@pytest.mark.parametrize("block", [ConvBlock, AttentionBlock])
@pytest.mark.parametrize("fast", [False, True])
def test_a_right_model_passes_and_nothing_is_left_changed(block, fast):
    deform_compat.patch(fast=fast)
    model = Detector(block)
    model.stem[0].weight.grad = grad = torch.ones_like(model.stem[0].weight)
    before, buffer = copy.deepcopy(model.state_dict()), model.stem[1].running_mean
    states = random.getstate(), np.random.get_state()[2]
    torch.manual_seed(0)
    check(model)
    drawn = torch.rand(3)
    torch.manual_seed(0)
    assert_same_bits((torch.randn(2, 3, 6, 7), torch.rand(3))[1], drawn)
    assert (random.getstate(), np.random.get_state()[2]) == states
    assert_same_bits(dict(model.state_dict()), dict(before))
    assert model.stem[1].running_mean is buffer
    assert [p.grad for p in model.parameters() if p.grad is not None] == [grad]
    assert grad.eq(1).all()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert {ConvBlock: "native", AttentionBlock: "reference"}[block] in deform_compat.stats()


@pytest.mark.parametrize(
    ("block", "layer"), [(ConvBlock, "neck.1.conv"), (AttentionBlock, "neck.1")]
)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_back_end_fails_at_its_first_layer(monkeypatch, block, layer, fault):
    deform_compat.patch(backend="portable")
    FAULTS[fault](monkeypatch, block.operator, "portable")
    with pytest.raises(AssertionError, match=f"^{layer} is the first layer that differs"):
        check(Detector(block))


@pytest.mark.parametrize("spoilt", ["output", "gradient of predict.weight"])
def test_a_difference_outside_the_layers_is_found_too(spoilt):
    def hook(module, inputs, output):
        if state.settings.backend == "reference":
            return output
        return output * 1.01 if spoilt == "output" else output * 1.1 - output.detach() * 0.1

    deform_compat.patch()
    model = ConvBlock(4)
    model.register_forward_hook(hook)
    with pytest.raises(AssertionError, match=f"^the {spoilt} is off by"):
        assert_model_matches(model, torch.randn(1, 4, 5, 6))


def test_a_model_that_never_reaches_us_fails():
    with pytest.raises(AssertionError, match=r"(?s)made no deformable call.*Try `fast`"):
        assert_model_matches(ConvBlock(4), torch.randn(1, 4, 5, 6))
    with pytest.raises(TypeError, match="must be a module or a function"):
        assert_model_matches("resnet")


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_in_a_mode(mode):
    deform_compat.patch(fast=True)
    model, image = nn.Sequential(ConvBlock(4), AttentionBlock(4)), torch.randn(1, 4, 5, 6)
    with mode():
        assert_model_matches(model, image)
    assert deform_compat.stats() == {"cpu": 2, "native": 1, "reference": 1}


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_mmcvs_layer(ops, monkeypatch, fault):
    model = nn.Sequential(randomised(ops.ModulatedDeformConv2dPack(4, 4, 3, padding=1)))
    assert_model_matches(model, torch.randn(1, 4, 5, 6))
    if fault:
        FAULTS[fault](monkeypatch, ConvBlock.operator, "cpu")
        with pytest.raises(AssertionError, match=r"^0 is the first layer"):
            assert_model_matches(model, torch.randn(1, 4, 5, 6))


@pytest.mark.parametrize("operator", FUNCTIONS.values(), ids=lambda one: one.short_name)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_the_reference_is_a_back_end_that_is_never_chosen(operator, dtype):
    deform_compat.patch(backend="reference")
    call = operator.sample(dtype=dtype)
    output, _ = assert_matches_reference(call, "reference")
    assert_same_bits(output, expected_output(call).to(dtype))
    lines = [candidates(operator, kind, fast) for kind in (*DEVICES, "other") for fast in (0, 1)]
    assert not any("reference" in line for line in lines)
