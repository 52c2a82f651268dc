"""The ONNX exporter that is built on TorchScript (``dynamo=False``).

All the work is done when it meets torchvision's operator, so that scripted modules and names
imported before the patch are served too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import private
from deform_compat.dispatch import path
from deform_compat.export import decomposition
from deform_compat.operators.base import OPERATORS, AnyOperator

_TORCH: Any = torch
# The exporter takes the highest version that fits, so any symbolic of the user's wins over ours.
_VERSION = 0
_OLDEST_OPSET = 11


def attach(registration: Any, undo: ExitStack) -> None:
    passes = ("erase_number_types", "onnx_block")
    private.require("jit._get_trace_graph", *(f"_C._jit_pass_{name}" for name in passes))
    registry = registration.registry

    def detach(name: str) -> None:
        """The exporter garbles its error for an operator that has had a symbolic. We give it."""

        def refuse(g: Any, *_: Any) -> None:
            raise _TORCH.onnx.errors.UnsupportedOperatorError(name, g.opset, None)

        registry.unregister(name, _VERSION)
        registry.register(name, _VERSION, refuse, custom=True)

    for overload, (names, read) in decomposition.readers().items():
        symbolic = functools.partial(_symbolic, names, read)
        registry.unregister(overload.name(), _VERSION)
        registry.register(overload.name(), _VERSION, symbolic, custom=True)
        undo.callback(detach, overload.name())
    path.known_to_legacy_onnx.update(OPERATORS.keys() - _NODES.keys())
    undo.callback(path.known_to_legacy_onnx.clear)


def _deform_conv_node(g: Any, call: Any, values: dict[str, Any]) -> Any:
    return g.op(
        "DeformConv",
        *[values[k] for k in ("input", "weight", "offset", "bias", "mask") if k in values],
        strides_i=call.window.stride,
        pads_i=call.window.padding * 2,
        dilations_i=call.window.dilation,
        kernel_shape_i=call.window.kernel,
        group_i=call.groups,
        offset_group_i=call.offset_groups,
    )


_NODES = {"deform_conv2d": _deform_conv_node}  # the operators that ONNX has


def _symbolic(names: Sequence[str], read: Callable[..., Any], g: Any, *values: Any) -> Any:
    tensor_names = {name for operator in OPERATORS.values() for name in operator.names}
    # A tensor comes with what the tracer saw, in case the exporter's shape inference knows less.
    arguments = [
        (value, seen) if name in tensor_names else _constant(value)
        for name, value, seen in zip(names, values, g.original_node.inputs())
    ]
    operator, pairs, options = read(*arguments)
    for name, option in zip(operator.options, options):
        if ... in (option if isinstance(option, (tuple, list)) else [option]):
            raise RuntimeError(
                f"ONNX export of a deformable layer needs a constant {name}, but the model "
                f"computes it. Make it a constant, or export without scripting."
            )
    given = {name: pair for name, pair in zip(operator.names, pairs) if pair is not None}
    examples, inputs = _examples(operator, given), {k: value for k, (value, _) in given.items()}
    if operator.name in _NODES and not decomposition.is_wanted_in_onnx(g.opset):
        tensors = operator.tensors_type(*[examples.get(name) for name in operator.names])
        call = operator.validate(tensors, options, sizes=False)
        return _NODES[operator.name](g, call, inputs)
    if g.opset < _OLDEST_OPSET:
        raise RuntimeError(
            f"{operator.name} needs ONNX opset {_OLDEST_OPSET} or later, got {g.opset}"
        )
    return _convert(g, _trace(operator, examples, options), list(inputs.values()))


def _examples(operator: AnyOperator, given: dict[str, tuple[Any, Any]]) -> dict[str, Tensor]:
    """Small tensors with the node's channels and dtypes."""
    shapes = {name: _shape(name, *pair) for name, pair in given.items()}
    dtypes = {k: value.type().dtype() or seen.type().dtype() for k, (value, seen) in given.items()}
    known = next(filter(None, dtypes.values()))
    examples = {}
    for name, axes in decomposition.stand_ins(operator, shapes, itertools.count(2)).items():
        sizes = [size for size, _ in axes]
        if None in sizes:
            raise _not_inferred(f"{name}.shape[{sizes.index(None)}]")
        examples[name] = torch.zeros(sizes, dtype=dtypes[name] or known, device="cpu")
    return examples


def _shape(name: str, *values: Any) -> list[int | None]:
    found = [sizes for value in values if (sizes := value.type().varyingSizes()) is not None]
    if not found:
        raise _not_inferred(f"{name}.shape")
    return [next((size for size in sizes if size is not None), None) for sizes in zip(*found)]


def _not_inferred(what: str) -> RuntimeError:
    return RuntimeError(
        f"ONNX export of a deformable layer needs {what}, which it cannot infer. "
        f"Export the module without scripting it, and keep channels out of dynamic_axes."
    )


def _constant(value: Any) -> Any:
    """Ellipsis if the model computes it."""
    if value.node().kind() == "prim::ListConstruct":
        return [_constant(item) for item in value.node().inputs()]
    return value.node().t("value").tolist() if value.node().kind() == "onnx::Constant" else ...


def _trace(operator: AnyOperator, examples: dict[str, Tensor], options: Sequence[Any]) -> Any:
    """The decomposition as a TorchScript graph that remembers no size of the examples."""

    def function(*tensors: Tensor) -> Tensor:
        named = dict(zip(examples, tensors))
        ordered = operator.tensors_type(*[named.get(name) for name in operator.names])
        return path.decomposed(operator, ordered, options, sizes=False)

    tensors = tuple(examples.values())
    graph, _ = _TORCH.jit._get_trace_graph(function, tensors)  # it outlives torch.jit.trace
    _TORCH._C._jit_pass_erase_number_types(graph)
    for node in graph.nodes():
        for value in node.outputs():
            value.setDebugName("")  # shape inference goes by name, and these would collide
            if value.isCompleteTensor():
                value.setType(value.type().with_sizes([None] * value.type().dim()))
    return graph


def _convert(g: Any, graph: Any, values: Sequence[Any]) -> Any:
    """Converts a trace in the node's place, as the exporter does with a constant ``if``."""
    env = dict(zip(graph.inputs(), values))
    known = [set(values)] if hasattr(g, "values_in_env") else []
    onnx = _TORCH.onnx.OperatorExportTypes.ONNX
    env = _TORCH._C._jit_pass_onnx_block(graph.block(), g.block, onnx, env, *known, True)
    return env[next(graph.outputs())]
