"""Converts a deformable model node by node, as a hand-written fx-to-TensorRT interpreter does.

It builds an ONNX graph in place of an engine, so that it runs anywhere:

    pip install onnx onnxruntime
    python examples/fx_to_onnx.py
"""

import onnxruntime
import torch
import torchvision
from onnx import TensorProto, checker, helper, numpy_helper
from torch import fx, nn

import deform_compat

aten = torch.ops.aten


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Conv2d(3, 18, 3, padding=1)
        self.mask = nn.Conv2d(3, 9, 3, padding=1)
        self.deform = torchvision.ops.DeformConv2d(3, 8, 3, padding=1)

    def forward(self, x):
        return torch.relu(self.deform(x, self.offset(x), torch.sigmoid(self.mask(x))))


class Converter(fx.Interpreter):
    """Runs the graph on an example, and calls one handler for each node that needs the input.

    The rest, sizes included, become constants, so the result has the example's shape.
    """

    def __init__(self, module):
        super().__init__(module, garbage_collect_values=False)
        self.nodes = []
        self.constants = []
        self.names = {}  # For each example tensor that depends on the input, its name in ONNX.
        self.result = None  # What the node that is being converted gave for the example.

    def run_node(self, node):
        self.result = super().run_node(node)
        if node.op == "placeholder":
            self.names[self.result] = "input"
        elif node.op == "output":
            self.nodes.append(helper.make_node("Identity", [self.names[self.result]], ["output"]))
        elif isinstance(self.result, torch.Tensor) and self.needs_input(node):
            self.names[self.result] = self.handle(node)
        return self.result

    def handle(self, node):
        args, _ = self.fetch_args_kwargs_from_env(node)
        if node.op == "call_module":
            layer = self.fetch_attr(node.target)
            return HANDLERS[type(layer)](self, layer, *args)
        return HANDLERS[node.target](self, *args)

    def needs_input(self, node):
        if node.target is aten.full_like.default:  # It reads only the shape.
            return False
        return any(self.is_variable(self.env[source]) for source in node.all_input_nodes)

    def is_variable(self, value):
        return isinstance(value, torch.Tensor) and value in self.names

    def add(self, op_type, *inputs, **attributes):
        """Adds an ONNX node, and gives the name of its output."""
        name = f"{op_type}_{len(self.nodes)}"
        input_names = [self.name_of(value) for value in inputs]
        self.nodes.append(helper.make_node(op_type, input_names, [name], **attributes))
        return name

    def name_of(self, value):
        """A value that does not depend on the input becomes a constant of the file."""
        if self.is_variable(value):
            return self.names[value]
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(torch.as_tensor(value).numpy(), name))
        return name


# A handler takes the converter, and then the node's arguments as they were for the example.


def same_as(op_type):
    """The handler for an operator that takes the same inputs in ONNX."""

    def handler(converter, *inputs):
        return converter.add(op_type, *inputs)

    return handler


def binary(op_type):
    """The handler for an operator on two tensors, or on a tensor and a number."""

    def handler(converter, left, right):
        dtype = torch.result_type(left, right)  # ONNX wants a number to have the tensor's dtype.
        left = torch.as_tensor(left, dtype=dtype)
        right = torch.as_tensor(right, dtype=dtype)
        return converter.add(op_type, left, right)

    return handler


def cast(converter, input):
    dtype = helper.np_dtype_to_tensor_dtype(converter.result.numpy().dtype)
    return converter.add("Cast", input, to=dtype)


def concatenate(converter, parts, axis=0):
    return converter.add("Concat", *parts, axis=axis)


def expand(converter, input, sizes):
    return converter.add("Expand", input, list(converter.result.shape))


def reshape(converter, input, sizes_or_axis):
    return converter.add("Reshape", input, list(converter.result.shape))


def permute(converter, input, axes):
    return converter.add("Transpose", input, perm=axes)


def slice_axis(converter, input, axis, start, end, step=1):
    return converter.add("Slice", input, [start], [end], [axis], [step])


def sum_axes(converter, input, axes):
    return converter.add("ReduceSum", input, axes, keepdims=0)


def pad(converter, input, amounts, value=0.0):
    """torch gives (before, after) for each axis from the last. ONNX takes all the befores first."""
    before = [0] * input.dim()
    after = [0] * input.dim()
    for pair in range(len(amounts) // 2):
        axis = input.dim() - 1 - pair
        before[axis] = amounts[2 * pair]
        after[axis] = amounts[2 * pair + 1]
    return converter.add("Pad", input, before + after, float(value))


def window(stride, padding, dilation):
    return {"strides": stride, "pads": [*padding, *padding], "dilations": dilation}


def conv(converter, layer, input):
    attributes = window(layer.stride, layer.padding, layer.dilation)
    return converter.add("Conv", input, layer.weight, layer.bias, group=layer.groups, **attributes)


def deform_conv(converter, input, offset, weight, bias, stride, padding, dilation, mask):
    taps = weight.shape[2] * weight.shape[3]
    attributes = window(stride, padding, dilation)
    attributes["group"] = input.shape[1] // weight.shape[1]
    attributes["offset_group"] = mask.shape[1] // taps
    return converter.add("DeformConv", input, weight, offset, bias, mask, **attributes)


HANDLERS = {
    nn.Conv2d: conv,
    torch.relu: same_as("Relu"),
    torch.sigmoid: same_as("Sigmoid"),
    # If the target has a deformable layer of its own, this one handler is enough.
    deform_compat.deform_conv2d: deform_conv,
    # If it has none, lower() the graph and handle these.
    aten._to_copy.default: cast,
    aten.abs.default: same_as("Abs"),
    aten.add.Tensor: binary("Add"),
    aten.alias.default: same_as("Identity"),
    aten.bmm.default: same_as("MatMul"),
    aten.cat.default: concatenate,
    aten.clone.default: same_as("Identity"),
    aten.constant_pad_nd.default: pad,
    aten.embedding.default: same_as("Gather"),
    aten.expand.default: expand,
    aten.floor.default: same_as("Floor"),
    aten.gt.Scalar: binary("Greater"),
    aten.gt.Tensor: binary("Greater"),
    aten.logical_and.default: same_as("And"),
    aten.lt.Tensor: binary("Less"),
    aten.mul.Tensor: binary("Mul"),
    aten.permute.default: permute,
    aten.slice.Tensor: slice_axis,
    aten.sub.Tensor: binary("Sub"),
    aten.sum.dim_IntList: sum_axes,
    aten.unsqueeze.default: reshape,
    aten.view.default: reshape,
    aten.where.self: same_as("Where"),
}


def convert(module, example):
    converter = Converter(module)
    output = converter.run(example)
    graph = helper.make_graph(
        converter.nodes,
        "model",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, example.shape)],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, output.shape)],
        converter.constants,
    )
    file = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    checker.check_model(file, full_check=True)
    return file


def main():
    deform_compat.patch()
    torch.manual_seed(0)
    model = Model().eval().requires_grad_(False)
    example = torch.randn(2, 3, 16, 20)
    fresh = torch.randn(2, 3, 16, 20)  # Another input, on which the files are checked.

    traced = fx.symbolic_trace(model)
    lowered = deform_compat.export.lower(traced, (example,))
    for label, module in (("traced", traced), ("lowered", lowered)):
        file = convert(module, example)
        session = onnxruntime.InferenceSession(file.SerializeToString())
        (output,) = session.run(None, {"input": fresh.numpy()})
        error = float((torch.from_numpy(output) - model(fresh)).abs().max())
        print(f"{label}: {len(file.graph.node)} ONNX nodes, largest error {error:.1e}")
        if not error < 1e-5:  # NaN fails too.
            raise SystemExit("The converted model does not match PyTorch.")


if __name__ == "__main__":
    main()
