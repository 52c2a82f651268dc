"""What an operator's float64 reference gives for a call of any dtype and device."""

from __future__ import annotations

import torch
from torch import Tensor

from deform_compat.core.torch_state import private_autograd
from deform_compat.operators.base import Call, Tensors, converted, differentiable, in_float64


def expected_output(call: Call) -> Tensor:
    return call.operator.reference(in_float64(call))


def expected_results(call: Call, grad: Tensor | None) -> Tensors:
    """The output and, under ``grad``, the gradients."""
    if grad is None:
        return expected_output(call), *[None] * len(call.tensors)
    with private_autograd():
        call, wanted = (
            converted(in_float64(call), lambda t: t.detach().clone()),
            differentiable(call),
        )
        leaves = [tensor.requires_grad_() for tensor, want in zip(call.tensors, wanted) if want]
        output = expected_output(call)
        found = iter(torch.autograd.grad(output, leaves, grad.detach().cpu().double()))
    return output.detach(), *(next(found) if want else None for want in wanted)
