"""The last resort, on a device where every other back end has failed: a copy to the CPU and back.

That is what such a device does with torchvision's operator, so a program that ran goes on running.
"""

import torch
from torch import Tensor

from deform_compat.dispatch.routing import choose, load_backend
from deform_compat.operators.backend import AnyBackend, Backend, Rounding, run_backward
from deform_compat.operators.base import Call, Gradients, Wanted
from deform_compat.operators.calls import converted


class CpuFallback(Backend[Call]):
    name = "cpu_fallback"
    serves_any_operator = True

    def reasons(self, call: Call) -> list[str]:
        return ["the tensors are on the CPU already"] if call.input.is_cpu else []

    def rounding(self, call: Call) -> Rounding:
        return Rounding(positions=True)  # The CPU's back end may be torchvision's kernel.

    def forward(self, call: Call) -> Tensor:
        backend, on_cpu = _moved(call)
        return backend.forward(on_cpu).to(call.input.device)

    def backward(self, call: Call, grad: Tensor, wanted: Wanted) -> Gradients:
        backend, on_cpu = _moved(call)
        found = run_backward(backend, on_cpu, grad.cpu(), wanted, kept=())
        return {name: gradient.to(grad.device) for name, gradient in found.items()}


def _moved(call: Call) -> tuple[AnyBackend, Call]:
    """The back end that would take the call on the CPU, and the call there."""
    call = converted(call, torch.Tensor.cpu)
    return load_backend(call.operator, choose(call, forced=None).backend), call


BACKEND = CpuFallback()
