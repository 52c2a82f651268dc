"""Writes the nodes and their functions with the exporter that is built on ``torch.export``."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

from deform_compat.dispatch import export_choices
from deform_compat.export.functions.bodies import Example, function_of
from deform_compat.export.functions.nodes import DOMAIN, VERSION, Names, layer_of
from deform_compat.export.wrapping import wrap
from deform_compat.operators.base import OPERATORS, AnyOperator

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.onnx import ONNXProgram

_OLDEST_OPSET = 18  # The exporter cannot convert the decomposition to an older one.
_OLDEST_TORCH = "2.9"

_names: ContextVar[Names] = ContextVar("names")  # The layers of this thread's export.


def attach(compat: Any, undo: ExitStack) -> None:
    """Wraps the whole export, and its check of the result under ``verify=True``."""
    wrap(compat, "export_compat", _export_with_functions, undo)
    if torch.__version__ >= _OLDEST_TORCH:
        wrap(compat._core._verification, "verify_onnx_program", _verify_with_functions, undo)


def _export_with_functions(
    original: Callable[..., ONNXProgram], model: object, args: object, f: Any = None, **options: Any
) -> ONNXProgram:
    if not export_choices.functions.get():
        return original(model, args, f, **options)
    if torch.__version__ < _OLDEST_TORCH:
        raise RuntimeError(
            f"as_functions() needs torch {_OLDEST_TORCH} or later with dynamo=True, not "
            f"{torch.__version__}. Pass dynamo=False."
        )
    opset = options["opset_version"]
    if opset is not None and opset < _OLDEST_OPSET:
        raise RuntimeError(
            f"as_functions() needs opset {_OLDEST_OPSET} or later with dynamo=True, got {opset}"
        )
    names = Names()
    operators = [OPERATORS[name] for name in export_choices.FUNCTION_OPERATORS]
    ours = {operator.overload: _translation(operator, names) for operator in operators}
    options["custom_translation_table"] = {**ours, **(options["custom_translation_table"] or {})}
    token = _names.set(names)
    try:
        program = original(model, args, None, **options)
    finally:
        _names.reset(token)

    _add_functions(program, names)
    program.optimize = _keeping_functions(program)  # type: ignore[method-assign]
    if isinstance(f, io.BytesIO):
        f.write(program.model_proto.SerializeToString())
    elif f is not None:
        program.save(
            f,
            include_initializers=options["export_params"],
            keep_initializers_as_inputs=options["keep_initializers_as_inputs"],
            external_data=options["external_data"],
        )
    return program


def _translation(operator: AnyOperator, names: Names) -> Callable[..., object]:
    """It takes the dispatcher operator's arguments, with a value of the graph for each tensor."""

    def translate(*arguments: object) -> object:
        from torch.onnx._internal.exporter._torchlib.ops.symbolic import _call_symbolic_op

        values, options = operator.split(arguments)
        sampled = values[0]
        dtype = torch.float64 if sampled.dtype.name == "DOUBLE" else torch.float32
        layer = layer_of(operator, options, sampled.shape, dtype)
        name = names.name_of(layer)
        attributes: Any = layer.attributes()
        (output,) = _call_symbolic_op(
            name, DOMAIN, values, attributes, [sampled.dtype], VERSION, {}
        )
        return output

    return translate


def _verify_with_functions(
    original: Callable[..., object], program: ONNXProgram, *args: object, **kwargs: object
) -> object:
    """Some releases optimise after this check, so the functions stay only while it runs."""
    names = _names.get(None)
    if names is None:  # The call is not from an export of ours.
        return original(program, *args, **kwargs)
    _add_functions(program, names)
    try:
        return original(program, *args, **kwargs)
    finally:
        _take_functions(program)


def _add_functions(program: ONNXProgram, names: Names) -> None:
    from onnxscript import ir

    opset = program.model.opset_imports[""]
    for name, layer in names.layers.items():
        proto = function_of(name, layer, functools.partial(_export, opset=opset))
        function = ir.serde.deserialize_function(proto)
        program.model.functions[function.identifier()] = function
        program.model.opset_imports[DOMAIN] = VERSION


def _take_functions(program: ONNXProgram) -> dict[Any, Any]:
    functions = program.model.functions
    return {key: functions.pop(key) for key in list(functions) if functions[key].domain == DOMAIN}


def _keeping_functions(program: ONNXProgram) -> Callable[[], None]:
    """``program.optimize()`` would inline them, and the library would then find no node to run."""

    def optimize() -> None:
        ours = _take_functions(program)
        try:
            type(program).optimize(program)
        finally:
            program.model.functions.update(ours)

    return optimize


def _export(example: Example, opset: int) -> ModelProto:
    free = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in example.free_axes)
    program = torch.onnx.export(
        example.module,
        (example.tensors,),
        dynamo=True,
        opset_version=opset,
        input_names=example.names,
        dynamic_shapes=(free,),
        verbose=False,
    )
    assert program is not None
    return program.model_proto
