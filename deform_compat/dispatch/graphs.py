"""A call as one dispatcher operator, for whatever watches or compiles it.

Old releases of ``torch.compile`` trace this file. They cannot read ``call.operator``, so it is
passed in, nor ``operator.overload``, so that is looked up by name.
"""

import torch
from torch import Tensor

from deform_compat.core.private import below_autograd
from deform_compat.native import interop
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import AnyOperator, Call, Gradients, Wanted
from deform_compat.operators.conv.call import ConvCall


def recorded(operator: AnyOperator, call: Call) -> Tensor:
    """As torchvision's operator if that can express the call, and otherwise as ours."""
    if isinstance(call, ConvCall) and interop.expresses(operator, call):
        return interop.call_operator(call)
    overload = getattr(torch.ops.deform_compat, operator.schema_name).default
    output: Tensor = overload(*operator.tensors_of(call), *operator.options_of(call))
    return output


def recorded_backward(operator: AnyOperator, call: Call, grad: Tensor, wanted: Wanted) -> Gradients:
    names = [name for name in operator.names if name in wanted]
    if isinstance(call, ConvCall) and interop.expresses(operator, call):
        found = interop.call_backward(call, grad)
        return {name: found[name] for name in names}
    overload = getattr(torch.ops.deform_compat, operator.schema_name + "_backward").default
    is_wanted = [name in wanted for name in operator.names]
    gradients = overload(grad, is_wanted, *operator.tensors_of(call), *operator.options_of(call))
    return dict(zip(names, gradients))


class _Recorder(Backend[Call]):
    """Stands in for the back end while a tensor subclass, a mode or a compiler must see the call.

    The dispatcher operator's kernel then routes the call to a real one.
    """

    def forward(self, call: Call) -> Tensor:
        with below_autograd():
            return recorded(call.operator, call)

    def backward(self, call: Call, grad: Tensor, wanted: Wanted) -> Gradients:
        with below_autograd():
            return recorded_backward(call.operator, call, grad, wanted)


RECORDER = _Recorder()
