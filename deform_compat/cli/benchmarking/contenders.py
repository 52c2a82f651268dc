"""What is timed for a layer: its baseline, and each back end that accepts it."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from deform_compat.cli.benchmarking.baselines import BASELINES, Contender
from deform_compat.cli.benchmarking.timing import Task
from deform_compat.dispatch.autograd import Deformable
from deform_compat.dispatch.routing import candidates, load_backend, reasons
from deform_compat.names import BACKENDS
from deform_compat.native import interop
from deform_compat.operators.backend import run_forward
from deform_compat.operators.base import Call
from deform_compat.operators.conv.call import ConvCall


def contenders(call: Call, backward: bool) -> dict[str, Contender]:
    """By their labels, with the baseline first.

    "stock" is torchvision's own operator, which is the native back end without our checks.
    """
    call = call._replace(training=backward)
    baseline = BASELINES[call.operator.short_name]
    found = {baseline.label: baseline.make(call)}
    for name in _accepting_backends(call):
        if (
            name == "native"
            and isinstance(call, ConvCall)
            and interop.is_torchvisions(call.operator)
        ):
            found["stock"] = Contender(functools.partial(_run_torchvision, call), call.tensors)
        else:
            label = f"our {name}" if name == baseline.label else name
            found[label] = Contender(functools.partial(_run_backend, name, call), call.tensors)
    return found


def _accepting_backends(call: Call) -> list[str]:
    device_type = call.input.device.type
    usual = candidates(call.operator, device_type, fast=False)
    when_fast = candidates(call.operator, device_type, fast=True)
    on_device = [name for name in BACKENDS if name in usual or name in when_fast]
    return [name for name in on_device if not reasons(name, call, forced=name)]


def _run_torchvision(call: ConvCall, *tensors: Tensor) -> Tensor:
    call = call.with_tensors(tensors)
    if call.input.dtype == torch.bfloat16:
        # torchvision has no bfloat16 kernel, so this goes by float32.
        return interop.exported(call)
    return interop.call_operator(call)


def _run_backend(name: str, call: Call, *tensors: Tensor) -> Tensor:
    backend = load_backend(call.operator, name)
    call = call.with_tensors(tensors)
    output: Tensor
    if call.input.requires_grad:
        output = Deformable.apply(backend, name, call, *tensors)
    else:
        output, _kept = run_forward(backend, call, keep=False)
    return output


def task_of(contender: Contender, backward: bool) -> Task:
    """One forward pass, or with ``backward`` a forward pass and all the gradients."""
    if not backward:
        return functools.partial(contender.function, *contender.tensors)
    leaves = [None if tensor is None else _as_leaf(tensor) for tensor in contender.tensors]
    wanted = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    grad: Tensor | None = None

    def train() -> object:
        nonlocal grad
        output = contender.function(*leaves)
        if grad is None:  # It is made once, to keep it out of the later calls' times.
            grad = torch.ones_like(output)
        return output, torch.autograd.grad(output, wanted, grad)

    return train


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def channels_last(tensor: Tensor) -> Tensor:
    """Only images and volumes have such a format, so a bias stays as it is."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    if tensor.dim() not in formats:
        return tensor
    return tensor.contiguous(memory_format=formats[tensor.dim()])
