"""What an operator's float64 reference gives for a call of any dtype and device."""

from __future__ import annotations

from torch import Tensor

from deform_compat.operators.backend import by_autograd
from deform_compat.operators.base import Call, Gradients, in_float64


def expected_output(call: Call) -> Tensor:
    return call.operator.reference(in_float64(call))


def expected_results(call: Call, grad: Tensor | None) -> Gradients:
    """The "output" and, under ``grad``, the gradients."""
    if grad is None:
        return {"output": expected_output(call)}
    exact, outputs = in_float64(call), []

    def forward(call: Call) -> Tensor:
        outputs.append(expected_output(call))
        return outputs[0]

    found = by_autograd(forward, exact, grad.detach().cpu().double())
    return {"output": outputs[0].detach(), **found}
