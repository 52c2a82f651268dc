"""What the convolution owes to torchvision outside its kernel: graphs, autograd and autocast.

Old versions of ``torch.compile`` trace parts of this, so those read no property of a call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.core.torch_state import is_compiling, untraced
from deform_compat.native import torchvision_op
from deform_compat.native.torchvision_op import BACKWARD, FORWARD, Operands
from deform_compat.operators.base import AnyOperator, Gradients, converted
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.window import too_long_for_float32
from deform_compat.settings import state


def is_torchvisions(operator: AnyOperator) -> bool:
    return operator.name == "deform_conv2d"


def expresses(operator: AnyOperator, call: Any) -> bool:
    """Its operator has no arguments for these options, so its kernel takes them from the patch."""
    is_patched = is_torchvisions(operator) and state.installed
    return is_patched and not call.zero_edge and call.fast == state.settings.fast


def call_operator(call: ConvCall) -> Tensor:
    output: Tensor = torch.ops.torchvision.deform_conv2d(*torchvision_op.arguments_of(call))
    return output


def call_backward(call: ConvCall, grad: Tensor) -> Gradients:
    found = torchvision_op.overload(BACKWARD)(grad, *torchvision_op.arguments_of(call))
    return dict(zip(Operands._fields, found))


def exported(call: ConvCall) -> Tensor:
    """torchvision's own kernel may get this graph, and must neither refuse nor spoil the call."""
    is_broken = torchvision_op.import_error()
    if is_broken or not (state.installed or torchvision_op.has_kernel(FORWARD, "CPU")):
        return CONV.decomposition(call)
    dtype = call.input.dtype
    is_mixed = any(t is not None and t.dtype != dtype for t in call.tensors)
    if state.settings.backend == "native" and not (is_mixed or dtype == torch.bfloat16):
        return call_operator(call)
    with untraced():
        is_too_long = too_long_for_float32(call)
    if is_too_long:
        return CONV.decomposition(call)
    if dtype in HALF_DTYPES:
        return call_operator(converted(call, Tensor.float)).to(dtype)
    return call_operator(call)


def saved(call: ConvCall) -> Operands:
    """As torchvision saves them, since a checkpoint may be recomputed after ``unpatch()``."""
    input, weight = call.input, call.weight
    mask = input.new_empty((input.shape[0], 1)) if call.mask is None else call.mask
    bias = input.new_empty(weight.size(0)) if call.bias is None else call.bias
    return Operands(input, weight, call.offset, mask, bias)


def skips_autocast(operator: AnyOperator, tensors: Sequence[Any]) -> bool:
    """Whether torchvision computes these tensors as they are, under autocast too."""
    if not is_torchvisions(operator):
        return False
    input, offset, weight, _, mask = tensors
    if any(t is not None and t.dtype != input.dtype for t in (offset, weight, mask)):
        return False
    device = input.device.type
    return device != "cuda" if is_compiling() else not torchvision_op.casts_under_autocast(device)
