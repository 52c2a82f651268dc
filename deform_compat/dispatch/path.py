"""Takes a validated call to where it is computed or recorded."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Proxy

from deform_compat.core import torch_state
from deform_compat.core.arguments import check_like
from deform_compat.core.differentiation import needs_decomposition
from deform_compat.core.tensor_kinds import is_ordinary_eager
from deform_compat.dispatch import execute, export_choices
from deform_compat.dispatch.autograd import Deformable
from deform_compat.dispatch.execute import needs_grad
from deform_compat.dispatch.graphs import RECORDER, recorded, recorded_backward
from deform_compat.dispatch.higher_derivatives import batched_gradients, is_beyond_kernels
from deform_compat.dispatch.request import Request, make_request, new_request
from deform_compat.native import interop
from deform_compat.operators.base import (
    OPERATORS,
    CallT,
    Gradients,
    Operator,
    OptionsT,
    TensorsT,
    Wanted,
)
from deform_compat.operators.calls import input_of
from deform_compat.operators.conv.call import ConvCall
from deform_compat.report.verdict import note_reached

# The operators that export/onnx_legacy.py has taught to the legacy ONNX exporter. It is given those
# whole, since its optimiser crashes on a decomposition inside an autograd function such as
# InternImage's.
known_to_legacy_onnx: set[str] = set()


def run(
    operator: Operator[TensorsT, OptionsT, CallT], tensors: TensorsT, options: OptionsT
) -> Tensor:
    """The whole path, from arguments to the result."""
    return compute(make_request(operator, tensors, options))


def compute(request: Request) -> Tensor:
    tensors = request.operator.tensors_of(request.call)
    decompose = needs_decomposition(tensors)
    if decompose and not torch_state.is_compiling():
        output = execute.execute_decomposition(request.call)
    elif request.is_ordinary:
        output = execute.execute_hidden(request.call, needs_grad(tensors), request.repeat)
    else:
        output = _into_graph(request, decompose)
    return request.finish(output)


def _into_graph(request: Request, decompose: bool) -> Tensor:
    """For a call that a compiler, an exporter, a mode or a tensor subclass must see."""
    operator = request.operator
    tensors = operator.tensors_of(request.call)
    must_run_without_us = torch_state.is_exporting() and not _is_translated_whole(operator.name)
    # The casts are made already, and torchvision's own rule would undo those of fast=True.
    with torch_state.traceable_autocast_off(input_of(tensors).device.type):
        if decompose or must_run_without_us:
            options = operator.options_of(request.call)
            output: Tensor = _without_us(operator.name, decompose, *tensors, *options)
            return output
        return recorded(operator, request.call)


def _is_translated_whole(name: str) -> bool:
    """Whether the exporter at work takes our dispatcher operator, and has a hook of ours for it."""
    if export_choices.writes_as_function(name):
        return True
    if torch_state.is_dynamo_tracing() or not torch_state.is_tracing():
        return False
    return name in known_to_legacy_onnx and torch.onnx.is_in_onnx_export()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator, misc]
def _without_us(name: str, decompose: bool, *arguments: object) -> Tensor:
    """The call in operators that exist without this package.

    Dynamo puts this function in its graph unread, so it takes only tensors and constants. A strict
    export's later passes step into it. They can compare sizes, so the call is validated again.
    """
    operator = OPERATORS[name]
    note_reached()
    tensors, options = operator.split(arguments)
    call = new_request(operator, tensors, options).call
    if decompose:
        return operator.decomposition(call)
    if isinstance(call, ConvCall) and interop.is_torchvisions(operator):
        return interop.exported(call)
    return operator.exported_decomposition(call)


def from_autograd_key(request: Request) -> Tensor:
    """For a call that came as a dispatcher operator. If it is watched, it goes on down as one."""
    call = request.call
    tensors = call.tensors
    if needs_decomposition(tensors):
        return compute(request)
    if request.is_ordinary:
        output = execute.execute(call, needs_grad(tensors), request.repeat)
    elif needs_grad(tensors):
        output = Deformable.apply(RECORDER, None, call, *tensors)
    else:
        output = RECORDER.forward(call)
    return request.finish(output)


def from_kernel(request: Request) -> Tensor:
    """For a dispatcher operator's call that has come all the way down, past autograd."""
    with torch.no_grad():
        return request.finish(execute.execute(request.call, repeat=request.repeat))


def gradients(request: Request, grad: Tensor, wanted: Wanted) -> Gradients:
    """The backward, for callers with their own autograd function, such as the extensions'."""
    call = request.call
    if not torch_state.is_dynamo_tracing():  # The operator in its graph checks.
        with torch_state.untraced():
            check_like("grad_output", grad, call.input, call.output_shape)
    if not torch_state.is_compiling() and is_beyond_kernels(grad):
        return batched_gradients(RECORDER, call, grad, wanted)
    if request.is_ordinary and is_ordinary_eager((grad,)):
        return execute.execute_backward(call, grad, wanted)
    return recorded_backward(request.operator, call, grad, wanted)


def decomposed(
    operator: Operator[TensorsT, OptionsT, CallT],
    tensors: TensorsT,
    options: OptionsT,
    sizes: bool = True,
) -> Tensor:
    """The call in standard operators, for a graph that will run elsewhere."""
    request = new_request(operator, tensors, options, sizes=sizes)
    with torch_state.traceable_autocast_off(request.call.input.device.type):
        return request.finish(request.operator.exported_decomposition(request.call))


def fx_leaf(
    function: Callable[..., Tensor], *arguments: object, **keywords: object
) -> Tensor | None:
    """Under ``torch.fx``, makes a public function's call one node. Otherwise it gives None."""
    for argument in (*arguments, *keywords.values()):
        if isinstance(argument, Proxy):
            node = argument.tracer.create_proxy("call_function", function, arguments, keywords)
            return node  # type: ignore[return-value]  # A proxy stands for the tensor.
    return None
