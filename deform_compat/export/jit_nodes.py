"""Reads a deformable node of a TorchScript graph, for the ONNX exporter that is built on that."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.export.node_calls import NodeCall, Target
from deform_compat.export.stand_ins import stand_in_sizes

if TYPE_CHECKING:
    from torch._C import Node, Value

_COMPUTED = object()  # It stands for an option that is no constant of the graph.
# The numbers of onnx.TensorProto's types.
_ONNX_TYPES = {
    torch.float32: 1,
    torch.int32: 6,
    torch.int64: 7,
    torch.float16: 10,
    torch.float64: 11,
    torch.bfloat16: 16,
}


class JitTensor(NamedTuple):
    """One tensor in the exporter's two graphs. Either may know more of its shape and dtype."""

    in_onnx: Value  # It has what ONNX's shape inference found.
    in_torchscript: Value  # It has what the tracer saw.

    def dtype(self) -> torch.dtype | None:
        return self.in_torchscript.type().dtype() or self.in_onnx.type().dtype()

    def in_its_own_dtype(self, context: Any) -> JitTensor:
        """The exporter has its own rules of promotion, which may have made a float32 a float64."""
        dtype = self.dtype()
        if dtype is None or self.in_onnx.type().dtype() in (None, dtype):
            return self
        cast = context.op("Cast", self.in_onnx, to_i=_ONNX_TYPES[dtype])
        return JitTensor(cast, self.in_torchscript)

    def inferred_shape(self) -> list[int | None] | None:
        """Like ``shape``, but with only the sizes that are fixed in the file."""
        return _sizes_of(self.in_onnx)

    def shape(self) -> list[int | None] | None:
        """None stands for an unknown size, or for the whole shape if even its rank is unknown."""
        inferred = self.inferred_shape()
        seen = _sizes_of(self.in_torchscript)
        if inferred is None:
            return seen
        if seen is None:
            return inferred
        return [other if size is None else size for size, other in zip(inferred, seen)]


def read_node(target: Target, context: Any, onnx_values: Sequence[Value]) -> NodeCall[JitTensor]:
    """``onnx_values`` are the node's inputs, as the exporter has translated them."""
    node: Node = context.original_node
    arguments: list[object] = []
    for name, in_onnx, in_torchscript in zip(target.parameters, onnx_values, node.inputs()):
        if name not in target.operator.names:
            arguments.append(_constant_of(in_onnx))
        elif in_onnx.node().mustBeNone():  # An optional tensor is absent.
            arguments.append(None)
        else:
            arguments.append(JitTensor(in_onnx, in_torchscript).in_its_own_dtype(context))
    call = target.read(arguments)
    for name, option in call.options._asdict().items():
        parts = option if isinstance(option, (tuple, list)) else [option]
        if any(part is _COMPUTED for part in parts):
            raise RuntimeError(
                f"ONNX export of a deformable layer needs a constant {name}, but the model "
                f"computes it. Make it a constant, or export without scripting."
            )
    return call


def example_of(call: NodeCall[JitTensor]) -> NodeCall[Tensor]:
    """The same call on small tensors of zeros, which have the node's channels and dtypes."""
    shapes = {}
    for name, tensor in call.tensors.items():
        shape = tensor.shape()
        if shape is None:
            raise _not_inferred(f"{name}.shape")
        shapes[name] = shape
    stand_ins = stand_in_sizes(call.operator, shapes, candidates=itertools.count(2))

    dtypes = {name: tensor.dtype() for name, tensor in call.tensors.items()}
    first_known_dtype = next(dtype for dtype in dtypes.values() if dtype is not None)

    examples = {}
    for name, shape in shapes.items():
        sizes = []
        for axis, known_size in enumerate(shape):
            size = stand_ins[name].get(axis, known_size)
            if size is None:
                raise _not_inferred(f"{name}.shape[{axis}]")
            sizes.append(size)
        examples[name] = torch.zeros(sizes, dtype=dtypes[name] or first_known_dtype, device="cpu")
    return NodeCall(call.operator, examples, call.options)


def _sizes_of(value: Value) -> list[int | None] | None:
    # torch's stubs lack this method of a tensor's type.
    sizes: list[int | None] | None = value.type().varyingSizes()  # type: ignore[attr-defined]
    return sizes


def _constant_of(value: Value) -> object:
    node = value.node()
    if node.kind() == "prim::ListConstruct":
        return [_constant_of(item) for item in node.inputs()]
    if node.kind() == "onnx::Constant":
        return node.t("value").tolist()
    return _COMPUTED


def _not_inferred(what: str) -> RuntimeError:
    return RuntimeError(
        f"ONNX export of a deformable layer needs {what}, which it cannot infer. "
        f"Export the module without scripting it, and keep channels out of dynamic_axes."
    )
