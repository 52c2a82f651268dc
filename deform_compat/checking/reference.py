"""What an operator's float64 reference gives for a call of any dtype and device."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from deform_compat.operators.backend import Backend, by_autograd
from deform_compat.operators.base import Call, Gradients, Wanted, by_name, in_float64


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


class Reference(Backend[Any]):
    """Only ever forced."""

    name = "reference"
    serves_any_operator = True

    def forward(self, call: Call) -> Tensor:
        return expected_output(call).to(call.input.dtype).to(call.input.device)

    def backward(self, call: Call, grad: Tensor, wanted: Wanted) -> Gradients:
        found, given = expected_results(call, grad), by_name(call)
        return {name: found[name].to(given[name].dtype).to(grad.device) for name in wanted}


BACKEND = Reference()
