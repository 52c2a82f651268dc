"""Takes a validated call to where it is computed or recorded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from deform_compat.core import torch_state
from deform_compat.core.arguments import check_like
from deform_compat.core.torch_state import is_ordinary_eager, needs_decomposition
from deform_compat.dispatch import execute
from deform_compat.dispatch.autograd import Deformable, batched_gradients, is_beyond_kernels
from deform_compat.dispatch.execute import needs_grad
from deform_compat.dispatch.graphs import RECORDER, recorded, recorded_backward
from deform_compat.dispatch.request import Request, make_request, new_request
from deform_compat.native import interop
from deform_compat.operators.base import OPERATORS, Gradients, Operator, Wanted, split
from deform_compat.report.verdict import note_reached

# The operators that the legacy ONNX exporter has been taught. It is then given those, because its
# optimiser crashes on a decomposition inside an autograd function such as InternImage's.
known_to_legacy_onnx: set[str] = set()


def run(operator: Operator[Any], tensors: Sequence[Any], options: Sequence[Any]) -> Tensor:
    return compute(make_request(operator, tensors, options))


def compute(request: Request) -> Tensor:
    operator, call = request.operator, request.call
    input, *_ = tensors = [*call][: len(operator.names)]
    decompose = needs_decomposition(tensors)
    if decompose and not torch_state.is_compiling():
        return request.finish(execute.execute_decomposition(call))
    if request.is_ordinary:
        return request.finish(execute.execute_hidden(call, needs_grad(tensors), request.routes))
    traced = not torch_state.is_dynamo_tracing() and torch_state.is_tracing()
    is_known = traced and operator.name in known_to_legacy_onnx
    for_legacy_onnx = is_known and torch.onnx.is_in_onnx_export()
    # The casts are made already, and torchvision's own rule would undo those of fast=True.
    with torch_state.traceable_autocast_off(input.device.type):
        if decompose or (torch_state.is_exporting() and not for_legacy_onnx):
            output = _without_us(operator.name, decompose, *tensors, *operator.options_of(call))
        else:
            output = recorded(operator, call)
    return request.finish(output)


# Dynamo steps over it. A strict export's later passes step in, and they can compare sizes.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator, misc]
def _without_us(name: str, decompose: bool, *arguments: Any) -> Tensor:
    operator = OPERATORS[name]
    note_reached()
    call = new_request(operator, *split(operator, arguments)).call
    if decompose:
        return operator.decomposition(call)
    return (interop.exported if interop.is_torchvisions(operator) else _for_export)(call)


def _for_export(call: Any) -> Tensor:
    if "zero_edge" in call._fields:
        call = call._replace(zero_edge=True)  # the same output, with no second copy of the image
    return call.operator.decomposition(call)  # type: ignore[no-any-return]


def from_autograd_key(request: Request) -> Tensor:
    """For a call that came as a dispatcher operator. If it is watched, it goes on down as one."""
    call = request.call
    if needs_decomposition(call.tensors):
        return compute(request)
    if request.is_ordinary:
        return request.finish(execute.execute(call, needs_grad(call.tensors), request.routes))
    if needs_grad(call.tensors):
        return request.finish(Deformable.apply(RECORDER, None, call, *call.tensors))
    return request.finish(RECORDER.forward(call))


def gradients(request: Request, grad: Any, wanted: Wanted) -> Gradients:
    """For callers with their own autograd, such as the extensions."""
    operator, call = request.operator, request.call
    if not torch_state.is_dynamo_tracing():  # the operator in its graph checks
        with torch_state.untraced():
            check_like("grad_output", grad, call.input, call.output_shape)
    if not torch_state.is_compiling() and is_beyond_kernels(grad):
        return batched_gradients(RECORDER, call, grad, wanted)
    if request.is_ordinary and is_ordinary_eager((grad,)):
        return execute.execute_backward(call, grad, wanted)
    return recorded_backward(operator, call, grad, wanted)


def decomposed(
    operator: Operator[Any], tensors: Sequence[Any], options: Sequence[Any], sizes: bool = True
) -> Tensor:
    """The call as standard operators, for a graph that will run elsewhere."""
    request = new_request(operator, tensors, options, sizes=sizes)
    with torch_state.traceable_autocast_off(request.call.input.device.type):
        return request.finish(_for_export(request.call))


def fx_leaf(function: Any, *arguments: Any, **keywords: Any) -> Tensor | None:
    """Under ``torch.fx``, a public function's call becomes one node that targets the function."""
    for argument in (*arguments, *keywords.values()):
        if isinstance(argument, Proxy):
            node: Any = argument.tracer.create_proxy("call_function", function, arguments, keywords)
            return node  # type: ignore[no-any-return]
    return None
