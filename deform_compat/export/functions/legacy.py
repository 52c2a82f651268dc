"""Writes the nodes and their functions with the exporter that is built on TorchScript."""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import sys
import warnings
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from deform_compat.dispatch.export_choices import writes_functions
from deform_compat.export.functions.bodies import Example, function_of
from deform_compat.export.functions.nodes import DOMAIN, Names, layer_of
from deform_compat.export.jit_nodes import JitTensor
from deform_compat.export.node_calls import NodeCall
from deform_compat.export.wrapping import wrap
from deform_compat.operators.attention import ATTENTION

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch._C import Value

_OLDEST_OPSET = 15  # It is the first with functions in a file, and with CastLike.
_OLD_DIAGNOSTICS = "torch.onnx._internal.diagnostics._diagnostic"  # Only older torch has this.

# The layers of the export that is running. This exporter allows one at a time in a process.
_names = Names()


def node_for(context: Any, call: NodeCall[JitTensor], example: NodeCall[Tensor]) -> Value:
    """What the symbolic gives inside ``as_functions()``."""
    if context.opset < _OLDEST_OPSET:
        raise RuntimeError(
            f"as_functions() needs ONNX opset {_OLDEST_OPSET} or later, got {context.opset}"
        )
    sampled = example.tensors[call.operator.names[0]]
    layer = layer_of(call.operator, call.options, sampled.shape, sampled.dtype)
    attributes = {
        f"{name}_{'f' if isinstance(value, float) else 'i'}": value
        for name, value in layer.attributes().items()
    }
    inputs = [tensor.in_onnx for tensor in call.tensors.values()]
    node: Value = context.op(f"{DOMAIN}::{_names.name_of(layer)}", *inputs, **attributes)

    # The exporter cannot infer the shape of a node that it does not know.
    sizes = [*_leading_sizes(call), layer.groups * layer.group_channels]
    node.setType(torch.TensorType.create_from_tensor(sampled).with_sizes(sizes))
    return node


def _leading_sizes(call: NodeCall[JitTensor]) -> list[int | None]:
    """The output's sizes before its channels. Those that may vary are None."""
    name, count = ("weights", 2) if call.operator is ATTENTION else ("mask", 3)
    sizes = call.tensors[name].inferred_shape()
    return [None] * count if sizes is None else sizes[:count]


def attach(proto_utils: Any, undo: ExitStack) -> None:
    """Wraps the last step before the file is written, in which the exporter adds functions."""
    state = importlib.import_module(_module_of_globals(proto_utils)).GLOBALS

    def add_functions(original: Any, file: bytes, *args: object, **kwargs: object) -> object:
        file = original(file, *args, **kwargs)
        return _with_our_functions(file, state) if writes_functions() and _names.layers else file

    wrap(proto_utils, "_add_onnxscript_fn", add_functions, undo)
    undo.callback(_names.layers.clear)  # An export that failed has left its layers.


def _module_of_globals(proto_utils: Any) -> str:
    """torch 2.9 moved it into the package of this exporter."""
    package = proto_utils.__package__
    return f"{package}._globals" if package.endswith("_exporter") else "torch.onnx._globals"


def _with_our_functions(file: bytes, state: Any) -> bytes:
    import onnx

    # An earlier export may have failed, and left layers that this file does not have.
    layers = {name: layer for name, layer in _names.layers.items() if name.encode() in file}
    _names.layers.clear()
    model = onnx.load_model_from_string(file)
    export = functools.partial(_export, opset=state.export_onnx_opset_version)
    with _as_if_finished(state):
        model.functions.extend(function_of(name, layer, export) for name, layer in layers.items())
    with_functions: bytes = model.SerializeToString()
    return with_functions


def _as_if_finished(state: Any) -> ExitStack:
    """The exporter would otherwise refuse to begin another export."""
    undo = ExitStack()
    undo.callback(setattr, state, "in_onnx_export", True)
    state.in_onnx_export = False
    diagnostics: Any = sys.modules.get(_OLD_DIAGNOSTICS)
    if diagnostics is not None:
        undo.callback(setattr, diagnostics, "_context", diagnostics._context)
        diagnostics._context = diagnostics.engine.background_context
    return undo


def _export(example: Example, opset: int) -> ModelProto:
    import onnx

    options: dict[str, Any] = {
        "opset_version": opset,
        "input_names": example.names,
        "dynamic_axes": {
            name: {axis: f"{name}_{axis}" for axis in axes}
            for name, axes in zip(example.names, example.free_axes)
        },
    }
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        options["dynamo"] = False
    file: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would be about an export that the user never made.
        torch.onnx.export(example.module, (example.tensors,), file, **options)
    return onnx.load_model_from_string(file.getvalue())
