"""A few steps of the example's network, beside the same steps on the CPU without the patch."""

import copy
import runpy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import deform_compat
from deform_compat.core.device import device_named
from tests.portable.real_devices import DEVICE, on_device
from tests.support.processes import ROOT

pytestmark = on_device


def losses(model, images, labels):
    def loss_of(parameters):
        logits = torch.func.functional_call(model, parameters, images)
        return nn.functional.cross_entropy(logits, labels)

    parameters = dict(model.named_parameters())
    found = []
    for _ in range(4):
        if images.device.type == "jax":
            from torchax import interop

            loss, gradients = interop.jax_value_and_grad(loss_of)(parameters)
        else:
            loss = loss_of(parameters)
            gradients = dict(zip(parameters, torch.autograd.grad(loss, [*parameters.values()])))
        with torch.no_grad():
            parameters = {
                name: value - 0.05 * gradients[name] for name, value in parameters.items()
            }
        parameters = {name: value.requires_grad_() for name, value in parameters.items()}
        found.append(float(loss.detach().cpu()))
    return found


def test_training_follows_the_cpus():
    load_digits = pytest.importorskip("sklearn.datasets").load_digits
    block = runpy.run_path(str(ROOT / "examples/train_digits.py"))["DeformableBlock"]
    digits = load_digits()
    images = torch.tensor(digits.images[:50, None] / 16, dtype=torch.float32, device="cpu")
    labels = torch.tensor(digits.target[:50], device="cpu")
    with cpu_alone():
        torch.manual_seed(0)
        model = nn.Sequential(block(1, 8, 1), block(8, 16, 2), nn.Flatten(), nn.Linear(256, 10))
        moved = copy.deepcopy(model)
        expected = losses(model, images, labels)
    deform_compat.patch()
    found = losses(moved.to(DEVICE), images.to(DEVICE), labels.to(DEVICE))
    assert deform_compat.stats() == {"portable": 8}
    assert found == pytest.approx(expected, rel=1e-3)
    assert found[-1] < found[0]


def cpu_alone():
    return device_named(DEVICE).set_aside() or nullcontext()
