"""What an operator's float64 reference gives for a call of any dtype and device."""

from __future__ import annotations

import torch
from torch import Tensor

from deform_compat.core.torch_state import private_autograd
from deform_compat.operators.base import (
    Call,
    Gradients,
    by_name,
    converted,
    differentiable,
    in_float64,
)


def expected_output(call: Call) -> Tensor:
    return call.operator.reference(in_float64(call))


def expected_results(call: Call, grad: Tensor | None) -> Gradients:
    """The "output" and, under ``grad``, the gradients."""
    if grad is None:
        return {"output": expected_output(call)}
    with private_autograd():
        call = converted(in_float64(call), lambda tensor: tensor.detach().clone())
        leaves = {name: by_name(call)[name].requires_grad_() for name in differentiable(call)}
        output = expected_output(call)
        found = torch.autograd.grad(output, list(leaves.values()), grad.detach().cpu().double())
    return {"output": output.detach(), **dict(zip(leaves, found))}
