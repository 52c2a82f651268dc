"""What is timed for a layer. The first contender is the yardstick."""

import functools
from typing import Any

import torch
from torch import Tensor

from deform_compat.cli.benchmarking.timing import Task
from deform_compat.dispatch.autograd import Deformable
from deform_compat.dispatch.routing import load_backend, reasons
from deform_compat.operators.backend import run_forward
from deform_compat.operators.base import Call, Contender
from deform_compat.operators.conv import CONV, stock
from deform_compat.startup.names import BACKENDS


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def task_of(contender: Contender, backward: bool) -> Task:
    function, tensors = contender
    if not backward:
        return functools.partial(function, *tensors)
    leaves = [t if t is None else t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    wanted = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    grads: list[Tensor] = []

    def train() -> object:
        output = function(*leaves)
        if not grads:
            grads.append(torch.ones_like(output))
        return output, torch.autograd.grad(output, wanted, grads)

    return train


def contenders(call: Call, backward: bool) -> dict[str, Contender]:
    """Those that can run the call. "stock" stands for the native back end, without its checks."""
    call = call._replace(training=backward)
    found = call.operator.yardsticks(call)
    for name in BACKENDS:
        if not reasons(name, call, forced=name):
            function = _stock if name == "native" else functools.partial(_backend, name)
            found["stock" if name == "native" else name] = Contender(
                functools.partial(function, call), call.tensors
            )
    return found


def _stock(call: Any, *tensors: Tensor) -> Tensor:
    call = call.with_tensors(tensors)
    if call.input.dtype == torch.bfloat16:
        return CONV.exported(call)
    return stock.overload(stock.FORWARD)(*stock.arguments_of(call))  # type: ignore[no-any-return]


def _backend(name: str, call: Call, *tensors: Tensor) -> Tensor:
    backend, call = load_backend(call.operator, name), call.with_tensors(tensors)
    if tensors[0].requires_grad:
        return Deformable.apply(backend, name, call, *tensors)  # type: ignore[no-any-return]
    return run_forward(backend, call, keep=False)[0]
