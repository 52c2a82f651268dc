"""Each operator, under each of the modes that a program may be in."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import deform_conv2d as early_alias

import deform_compat
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.dispatch.routing import candidates, load_backend
from deform_compat.operators.backend import Rounding
from deform_compat.operators.calls import converted
from deform_compat.operators.conv import CONV
from deform_compat.operators.draw import random_grad
from tests.dispatch.entries import Model
from tests.portable.real_devices import DEVICE, needs_autograd, on_device, unless
from tests.support.calls import as_leaves, assert_close_to, run, run_with_gradients
from tests.support.forgetting import forget_probes

pytestmark = on_device


class Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


def autocast():
    if not getattr(torch.amp, "is_autocast_available", lambda _: False)(DEVICE):
        pytest.skip(f"{DEVICE} has no autocast")
    return torch.autocast(DEVICE, dtype=torch.bfloat16)


MODES = {
    "eager": nullcontext,
    "flop counter": lambda: FlopCounterMode(display=False),
    "dispatch mode": Watcher,
    "function mode": lambda: torch.device("cpu"),
    "autocast": autocast,
    "the CPU's autocast": lambda: torch.autocast("cpu"),
}
ON_THE_HOST = {("lazy", mode): ["cpu_fallback"] for mode in ("flop counter", "dispatch mode")}
# Each is an operator, and what to call in place of its public function.
WAYS = {operator.short_name: (operator, None) for operator in FUNCTIONS.values()}
WAYS["alias"] = (CONV, early_alias)


@pytest.fixture(params=WAYS.values(), ids=WAYS)
def way(request):
    """Each starts with no probe done, since that too must work in any mode."""
    operator, function = request.param
    forget_probes()
    deform_compat.patch(fast=True)
    return operator.sample(device=DEVICE), function


def assert_right(call, output, grad=None, gradients=(), backends=None):
    (backend,) = deform_compat.stats()
    assert backend in (backends or candidates(call.operator, DEVICE, True))
    assert output.device.type == DEVICE
    rounding = load_backend(call.operator, backend).rounding(call)
    assert_close_to(call, output, grad, gradients, rounding)


@pytest.mark.parametrize("mode", MODES)
def test_inference(way, mode):
    call, function = way
    with MODES[mode](), torch.no_grad():
        output = run(call, function)
    assert_right(call, output, backends=ON_THE_HOST.get((DEVICE, mode)))


@needs_autograd
@pytest.mark.parametrize("mode", MODES)
def test_training(way, mode):
    call, function = way
    grad = random_grad(call)
    with MODES[mode]():
        output, gradients = run_with_gradients(call, function, grad)
    assert_right(call, output, grad, gradients, ON_THE_HOST.get((DEVICE, mode)))


@pytest.mark.parametrize("made", ["before", "inside"])
def test_inference_mode(way, made):
    call, function = way
    if function and DEVICE == "jax":
        pytest.skip(
            "torchax refuses torchvision's operator here, before any kernel of ours is asked"
        )
    leaves = as_leaves(call)
    with torch.inference_mode():
        given = converted(call, lambda tensor: tensor + 0) if made == "inside" else leaves
        output = run(given, function)
    reaches_only_our_kernel = function is not None and DEVICE in ("lazy", "xla")
    assert_right(call, output, backends=["cpu_fallback"] if reaches_only_our_kernel else None)


@needs_autograd
def test_a_mode_that_begins_after_the_forward(way):
    call, function = way
    call = as_leaves(call)
    grad = random_grad(call)
    output = run(call, function)
    with FlopCounterMode(display=False):
        output.backward(grad)
    assert_right(call, output, grad, [tensor.grad for tensor in call.tensors])


@unless("lazy", "jax", reason="torch.compile does not take its tensors")
def test_compiled_in_one_graph(way):
    call, function = way
    call = as_leaves(call)
    grad = random_grad(call)
    model = Model(call)
    model.function = function or model.function
    torch._dynamo.reset()
    backend = "openxla" if DEVICE == "xla" else "aot_eager"
    output = torch.compile(model, backend=backend, fullgraph=True)(*model.inputs)
    output.backward(grad)
    assert_close_to(
        call, output, grad, [tensor.grad for tensor in call.tensors], Rounding(positions=True)
    )
    assert "cpu_fallback" not in deform_compat.stats()
