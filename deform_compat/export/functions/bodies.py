"""Makes the ONNX function for a layer, by exporting the layer alone with all its sizes free."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from deform_compat.dispatch import export_choices, path
from deform_compat.export.functions.nodes import DOMAIN, Layer
from deform_compat.operators.aggregate.call import AggregateOptions, count_taps, window_of
from deform_compat.operators.attention.call import AttentionOptions
from deform_compat.operators.base import Role

if TYPE_CHECKING:
    from onnx import FunctionProto, ModelProto, NodeProto

# No tracer takes these sizes for constants, as it would 0 or 1.
_IMAGES = 2
_QUERIES = 5
_LEVEL = (2, 3)


class Example(NamedTuple):
    """What an exporter needs to export one layer."""

    module: nn.Module
    tensors: tuple[Tensor, ...]
    names: list[str]
    free_axes: list[list[int]]  # For each tensor.


class _OneLayer(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, tensors: tuple[Tensor, ...]) -> Tensor:
        """They are one argument, since torch 2.9 cannot write a guard on ``*tensors``."""
        operator = self.layer.operator
        return path.run(operator, operator.tensors_type(*tensors), self.layer.options)


def function_of(name: str, layer: Layer, export: Callable[[Example], ModelProto]) -> FunctionProto:
    """``export`` runs the exporter that writes the whole file, at that file's opset."""
    operator = layer.operator
    example = Example(
        module=_OneLayer(layer).eval(),
        tensors=_example_tensors(layer),
        names=[f"converted_{tensor_name}" for tensor_name in operator.names],
        free_axes=[list(operator.free_axes.get(one, ())) for one in operator.names],
    )
    as_decomposition = export_choices.choosing(export_choices.functions, False)
    with as_decomposition, torch.autocast("cpu", enabled=False):
        model = export(example)
    return _as_function(name, layer, model, example.names)


def _example_tensors(layer: Layer) -> tuple[Tensor, ...]:
    def zeros(*shape: int) -> Tensor:
        dtype = torch.float64 if layer.is_float64 else torch.float32
        return torch.zeros(_IMAGES, *shape, dtype=dtype, device="cpu")

    options = layer.options
    if isinstance(options, AttentionOptions):
        points = options.points or ()
        shapes = torch.tensor([_LEVEL] * len(points), device="cpu")
        value = zeros(int(shapes.prod(1).sum()), layer.groups, layer.group_channels)
        samples = (_QUERIES, layer.groups, sum(points))
        return value, shapes, zeros(*samples, 2), zeros(*samples)

    assert isinstance(options, AggregateOptions)
    window = window_of(options)
    height, width = [span + 1 + 2 * step for span, step in zip(window.spans(), window.stride)]
    grid = window.output_size(height, width)
    samples_per_pixel = layer.groups * count_taps(window.kernel, options.remove_center)
    input = zeros(height, width, layer.groups * layer.group_channels)
    return input, zeros(*grid, 2 * samples_per_pixel), zeros(*grid, samples_per_pixel)


def _as_function(name: str, layer: Layer, model: ModelProto, converted: list[str]) -> FunctionProto:
    """The function converts its inputs and its output, so it takes any type of float.

    It must, since a tool that turns a file into float16 leaves its functions as they are.
    """
    from onnx import TensorProto, helper

    operator = layer.operator
    float_type = TensorProto.DOUBLE if layer.is_float64 else TensorProto.FLOAT
    nodes: list[NodeProto] = []
    for (given, role), target in zip(operator.roles.items(), converted):
        to = TensorProto.INT64 if role is Role.INDEX else float_type
        nodes.append(helper.make_node("Cast", [given], [target], to=to))
    for constant in model.graph.initializer:
        nodes.append(helper.make_node("Constant", [], [constant.name], value=constant))
    for node in model.graph.node:
        # A copy has none of the exporter's notes, which hold the paths of source files.
        nodes.append(helper.make_node(node.op_type, node.input, node.output))
        nodes[-1].attribute.extend(node.attribute)
    (result,) = model.graph.output
    nodes.append(helper.make_node("CastLike", [result.name, operator.names[0]], ["sums"]))

    for number, node in enumerate(nodes):  # ONNX Runtime 1.20 fails on a node that has no name.
        node.name = f"{node.op_type}_{number}"
    return helper.make_function(
        DOMAIN,
        name,
        inputs=operator.names,
        outputs=["sums"],
        nodes=nodes,
        opset_imports=[opset for opset in model.opset_import if opset.domain == ""],
        attributes=list(layer.attributes()),
    )
