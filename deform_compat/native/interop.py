"""What the convolution owes to torchvision outside its kernel: graphs, autograd and autocast.

``torch.compile`` traces parts of this file. Its old releases cannot read a named tuple's property.
"""

import torch
from torch import Tensor

from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.core.private import new_empty
from deform_compat.core.torch_state import is_compiling, untraced
from deform_compat.native import torchvision_op
from deform_compat.native.torchvision_op import BACKWARD, FORWARD, Operands
from deform_compat.operators.base import AnyOperator, Gradients, Tensors
from deform_compat.operators.calls import converted
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvCall, ConvTensors
from deform_compat.operators.window import too_long_for_float32
from deform_compat.settings import state


def is_torchvisions(operator: AnyOperator) -> bool:
    """Whether it is the 2-D convolution, the only operator that torchvision has."""
    # This compares names because old releases of torch.compile cannot trace ``operator is CONV``.
    return operator.name == "deform_conv2d"


def expresses(operator: AnyOperator, call: ConvCall) -> bool:
    """Whether torchvision's operator can stand for the call in a graph.

    It has no arguments for ``zero_edge`` and ``fast``. Our kernel for it takes the first to be
    false, and the second from the patch.
    """
    if not (is_torchvisions(operator) and state.installed):
        return False
    return not call.zero_edge and call.fast == state.settings.fast


def call_operator(call: ConvCall) -> Tensor:
    """Goes through the whole dispatcher, so that a graph or a mode sees torchvision's operator."""
    output: Tensor = torch.ops.torchvision.deform_conv2d(*torchvision_op.arguments_of(call))
    return output


def call_backward(call: ConvCall, grad: Tensor) -> Gradients:
    """The same for the backward."""
    found = torchvision_op.overload(BACKWARD)(grad, *torchvision_op.arguments_of(call))
    return dict(zip(Operands._fields, found))


def exported(call: ConvCall) -> Tensor:
    """The call, for a graph that may run on torchvision's own kernel.

    That kernel must neither refuse the call nor spoil it.
    """
    if not _has_operator():
        return CONV.decomposition(call)
    if state.settings.backend == "native" and _kernel_takes_dtypes(call):
        return call_operator(call)  # The user has asked for that kernel, however inexact it is.
    with untraced():
        is_too_long = too_long_for_float32(call)
    if is_too_long:
        return CONV.decomposition(call)
    if call.input.dtype in HALF_DTYPES:
        return call_operator(converted(call, Tensor.float)).to(call.input.dtype)
    return call_operator(call)


def _has_operator() -> bool:
    if torchvision_op.import_error() is not None:
        return False
    return state.installed or torchvision_op.has_kernel(FORWARD, "CPU")


def _kernel_takes_dtypes(call: ConvCall) -> bool:
    dtype = call.input.dtype
    is_uniform = all(tensor is None or tensor.dtype == dtype for tensor in call.tensors)
    return is_uniform and dtype != torch.bfloat16


def saved(call: ConvCall) -> Operands:
    """The tensors that torchvision saves for its backward, in its order and with its dummies.

    A checkpoint may be recomputed after ``unpatch()``, and must then find the same shapes.
    """
    input = call.input
    mask = new_empty(input, (input.shape[0], 1)) if call.mask is None else call.mask
    bias = new_empty(input, call.weight.size(0)) if call.bias is None else call.bias
    return Operands(input, call.weight, call.offset, mask, bias)


def skips_autocast(operator: AnyOperator, tensors: Tensors) -> bool:
    """Whether torchvision computes these tensors as they are, even under autocast."""
    if not is_torchvisions(operator):
        return False
    assert isinstance(tensors, ConvTensors)
    for tensor in (tensors.offset, tensors.weight, tensors.mask):  # The bias may have any dtype.
        if tensor is not None and tensor.dtype != tensors.input.dtype:
            return False
    device_type = tensors.input.device.type
    if is_compiling():  # torch.compile cannot ask the dispatcher. torchvision's rule is for CUDA.
        return device_type != "cuda"
    return not torchvision_op.casts_under_autocast(device_type)
