"""Converts an ONNX file to float16, but for the nodes that hold attention's coordinates.

    python examples/keep_coordinates.py model.onnx float16.onnx

For int8, give ``quantize_static`` the same nodes: ``nodes_to_exclude=coordinate_nodes(graph)``.
"""

import sys

import onnx
from onnxruntime.transformers.fusion_utils import FusionUtils
from onnxruntime.transformers.onnx_model import OnnxModel

# The layers that predict offsets, which are small numbers, and what gives only a size.
SOURCES = ("Conv", "Gemm", "MatMul", "Shape")


def coordinate_nodes(graph):
    """The names of each Floor, of all that leads to it from a source, and of what reads those."""
    makers = {value: node for node in graph.node for value in node.output}
    pending = [node.output[0] for node in graph.node if node.op_type == "Floor"]
    coordinates = set()
    while pending:
        value = pending.pop()
        if value in makers and value not in coordinates and makers[value].op_type not in SOURCES:
            coordinates.add(value)
            pending += makers[value].input
    constants = {node.output[0] for node in graph.node if node.op_type == "Constant"}
    computed = coordinates - constants
    return [n.name for n in graph.node if coordinates & {*n.output} or computed & {*n.input}]


def to_float16(model, keep):
    converted = OnnxModel(model)
    converted.convert_float_to_float16(use_symbolic_shape_infer=False, node_block_list=keep)
    # The converter leaves a cast to float16 in front of each Cast that it was told to keep.
    converted.topological_sort()
    FusionUtils(converted).remove_cascaded_cast_nodes()
    return converted.model


if __name__ == "__main__":
    source, target = sys.argv[1:]
    model = onnx.load(source)
    onnx.save(to_float16(model, coordinate_nodes(model.graph)), target)
