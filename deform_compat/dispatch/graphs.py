"""A call as one dispatcher operator, for whatever watches or compiles it.

Old versions of ``torch.compile`` trace this, and can read no property of a call.
"""

from typing import Any

import torch
from torch import Tensor

from deform_compat.core.private import below_autograd
from deform_compat.native import interop
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import Call, Gradients, Operator, Wanted


def recorded(operator: Operator[Any], call: Any) -> Tensor:
    if interop.expresses(operator, call):
        return interop.call_operator(call)
    overload = getattr(torch.ops.deform_compat, operator.schema_name).default
    output: Tensor = overload(*[*call][: len(operator.names)], *operator.options_of(call))
    return output


def recorded_backward(operator: Any, call: Any, grad: Tensor, wanted: Wanted) -> Gradients:
    names = [name for name in operator.names if name in wanted]
    if interop.expresses(operator, call):
        found = interop.call_backward(call, grad)
        return {name: found[name] for name in names}
    overload = getattr(torch.ops.deform_compat, operator.schema_name + "_backward").default
    flags, tensors = [name in wanted for name in operator.names], [*call][: len(operator.names)]
    return dict(zip(names, overload(grad, flags, *tensors, *operator.options_of(call))))


class _Recorder(Backend[Any]):
    """Stands for the back end while a subclass, a mode or a compiler must see the call.

    The dispatcher operator's kernel then routes it.
    """

    def forward(self, call: Call) -> Tensor:
        with below_autograd():
            return recorded(call.operator, call)

    def backward(self, call: Call, grad: Tensor, wanted: Wanted) -> Gradients:
        with below_autograd():
            return recorded_backward(call.operator, call, grad, wanted)


RECORDER = _Recorder()
