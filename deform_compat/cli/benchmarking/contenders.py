"""What is timed for a layer. The first contender is the baseline."""

import functools
from itertools import chain
from typing import Any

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
    label, make_baseline = BASELINES[call.operator.short_name]
    found = {label: make_baseline(call)}
    names = [candidates(call.operator, call.input.device.type, fast) for fast in (False, True)]
    for name in [n for n in BACKENDS if n in chain(*names) and not reasons(n, call, forced=n)]:
        is_stock = name == "native" and interop.is_torchvisions(call.operator)
        function = _torchvisions if is_stock else functools.partial(_backend, name)
        label = "stock" if is_stock else f"our {name}" if name in found else name
        found[label] = Contender(functools.partial(function, call), call.tensors)
    return found


def _torchvisions(call: Any, *tensors: Tensor) -> Tensor:
    lacks_kernel = call.input.dtype == torch.bfloat16
    return (interop.exported if lacks_kernel else interop.call_operator)(call.with_tensors(tensors))


def _backend(name: str, call: Call, *tensors: Tensor) -> Tensor:
    backend, call = load_backend(call.operator, name), call.with_tensors(tensors)
    if call.input.requires_grad:
        return Deformable.apply(backend, name, call, *tensors)  # type: ignore[no-any-return]
    output, _ = run_forward(backend, call, keep=False)
    return output
