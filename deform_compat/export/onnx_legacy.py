"""Hooks the ONNX exporter that is built on TorchScript (``dynamo=False``).

That exporter calls a "symbolic" function to translate each node. Ours do all the work, and nothing
is done while the model is traced. So they also serve scripted modules, and names that were imported
before the patch.

A symbolic's first argument is the exporter's ``GraphContext``, whose module differs by release.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from deform_compat.core import private
from deform_compat.dispatch import export_choices, path
from deform_compat.export import decomposition
from deform_compat.export.functions.legacy import node_for
from deform_compat.export.jit_nodes import JitTensor, example_of, read_node
from deform_compat.export.node_calls import NodeCall, Target, targets
from deform_compat.operators.base import OPERATORS
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvCall

if TYPE_CHECKING:
    from torch._C import Graph, Value

# The exporter takes the highest version that fits, so any symbolic of the user's wins over ours.
_SYMBOLIC_VERSION = 0
_OLDEST_OPSET = 11
_DEFORM_CONV_INPUTS = ("input", "weight", "offset", "bias", "mask")  # In the order of ONNX.


def attach(registration: Any, undo: ExitStack) -> None:
    private.require(
        "jit._get_trace_graph", "_C._jit_pass_erase_number_types", "_C._jit_pass_onnx_block"
    )
    registry = registration.registry

    def register(name: str, symbolic: functools.partial[Value]) -> None:
        registry.unregister(name, _SYMBOLIC_VERSION)
        registry.register(name, _SYMBOLIC_VERSION, symbolic, custom=True)

    for target in targets():
        name = target.overload.name()
        register(name, functools.partial(_translate, target))
        undo.callback(register, name, functools.partial(_refuse, name))

    # A 2-D convolution reaches this exporter as torchvision's operator, and the others as ours.
    path.known_to_legacy_onnx.update(name for name in OPERATORS if name != CONV.name)
    undo.callback(path.known_to_legacy_onnx.clear)


def _refuse(name: str, context: Any, *values: Value) -> Value:
    """The symbolic that stays after the undo. It raises the error for an unknown operator.

    The exporter garbles that error itself, for an operator that has ever had a symbolic.
    """
    raise torch.onnx.errors.UnsupportedOperatorError(name, context.opset, None)


def _translate(target: Target, context: Any, *values: Value) -> Value:
    """The symbolic for every deformable operator."""
    call = read_node(target, context, values)
    example = example_of(call)
    if call.operator is CONV and not decomposition.is_wanted_in_onnx(context.opset):
        return _deform_conv_node(context, call, example)
    if export_choices.writes_as_function(call.operator.name):
        return node_for(context, call, example)
    if context.opset < _OLDEST_OPSET:
        raise RuntimeError(
            f"{call.operator.name} needs ONNX opset {_OLDEST_OPSET} or later, got {context.opset}"
        )
    inputs = [tensor.in_onnx for tensor in call.tensors.values()]
    return _translate_trace(context, _trace(example), inputs)


def _deform_conv_node(context: Any, call: NodeCall[JitTensor], example: NodeCall[Tensor]) -> Value:
    operator = example.operator
    tensors = operator.tensors_type(*example.all_tensors())
    conv: ConvCall = operator.validate(tensors, example.options, sizes=False)
    inputs = [call.tensors[name].in_onnx for name in _DEFORM_CONV_INPUTS if name in call.tensors]
    node: Value = context.op(
        "DeformConv",
        *inputs,
        strides_i=conv.window.stride,
        pads_i=(*conv.window.padding, *conv.window.padding),  # Before each axis, and then after.
        dilations_i=conv.window.dilation,
        kernel_shape_i=conv.window.kernel,
        group_i=conv.groups,
        offset_group_i=conv.offset_groups,
    )
    return node


def _trace(example: NodeCall[Tensor]) -> Graph:
    """The decomposition as a TorchScript graph that remembers no size of the example."""

    def traced(*tensors: Tensor) -> Tensor:
        call = NodeCall(example.operator, dict(zip(example.tensors, tensors)), example.options)
        return decomposition.decomposed(call, check_sizes=False)

    # torch.jit.trace is deprecated, but the exporter itself depends on this function.
    get_trace_graph: Any = torch.jit._get_trace_graph  # type: ignore[attr-defined]
    graph, _ = get_trace_graph(traced, tuple(example.tensors.values()))
    torch._C._jit_pass_erase_number_types(graph)
    for node in graph.nodes():
        for value in node.outputs():
            # Shape inference goes by name, and these names would collide with the model's.
            value.setDebugName("")
            if value.isCompleteTensor():
                unknown_sizes = [None] * value.type().dim()
                value.setType(value.type().with_sizes(unknown_sizes))
    trace: Graph = graph
    return trace


def _translate_trace(context: Any, trace: Graph, inputs: Sequence[Value]) -> Value:
    """Translates a trace in the node's place, as the exporter does with a constant ``if``."""
    in_onnx = dict(zip(trace.inputs(), inputs))  # The ONNX value for each value of the trace.
    arguments: list[Any] = [
        trace.block(),
        context.block,
        torch.onnx.OperatorExportTypes.ONNX,
        in_onnx,
    ]
    if hasattr(context, "values_in_env"):  # Later releases of torch take these as a set too.
        arguments.append(set(inputs))
    arguments.append(True)  # This is ``is_sub_block``, which has no keyword.
    in_onnx = torch._C._jit_pass_onnx_block(*arguments)
    (output,) = trace.outputs()
    return in_onnx[output]
