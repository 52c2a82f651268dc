"""What an operator's float64 reference gives for a call of any dtype and device."""

from __future__ import annotations

from torch import Tensor

from deform_compat.operators.backend import Backend, by_autograd
from deform_compat.operators.base import Call, Gradients, Wanted
from deform_compat.operators.calls import by_name, in_float64

Results = dict[str, Tensor]  # The "output", and each gradient under the name of its tensor.


def expected_output(call: Call) -> Tensor:
    """In float64, on the CPU."""
    return call.operator.reference(in_float64(call))


def expected_results(call: Call, grad: Tensor | None) -> Results:
    """The output, and every gradient if the output's ``grad`` is given."""
    if grad is None:
        return {"output": expected_output(call)}
    results: Results = {}

    def forward(call: Call) -> Tensor:
        output = expected_output(call)
        results["output"] = output.detach()  # The reference is too slow to run a second time.
        return output

    gradients = by_autograd(forward, in_float64(call), grad.detach().cpu().double())
    return {**results, **gradients}


class Reference(Backend[Call]):
    """The reference as a back end. It is in no device's line, so it runs only if it is forced."""

    name = "reference"
    serves_any_operator = True

    # Results are cast before they move, because some devices have no float64.

    def forward(self, call: Call) -> Tensor:
        return expected_output(call).to(call.input.dtype).to(call.input.device)

    def backward(self, call: Call, grad: Tensor, wanted: Wanted) -> Gradients:
        results = expected_results(call, grad)
        tensors = by_name(call)
        return {name: results[name].to(tensors[name].dtype).to(grad.device) for name in wanted}


BACKEND = Reference()
