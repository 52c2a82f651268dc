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
        self.nodes, self.constants = [], []
        self.names = {}  # for each example tensor that depends on the input, its name in ONNX

    def run_node(self, node):
        self.value = value = super().run_node(node)
        if node.op == "placeholder":
            self.names[value] = "input"
        elif node.op == "output":
            self.nodes.append(helper.make_node("Identity", [self.names[value]], ["output"]))
        elif isinstance(value, torch.Tensor) and self.needs_input(node):
            args, _ = self.fetch_args_kwargs_from_env(node)
            target = node.target
            if node.op == "call_module":
                layer = self.fetch_attr(target)
                target, args = type(layer), (layer, *args)
            self.names[value] = HANDLERS[target](self, *args)
        return value

    def needs_input(self, node):
        if node.target is aten.full_like.default:  # it reads only the shape
            return False
        return any(self.is_variable(self.env[source]) for source in node.all_input_nodes)

    def is_variable(self, value):
        return isinstance(value, torch.Tensor) and value in self.names

    def add(self, op_type, *inputs, **attributes):
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(op_type, map(self.name_of, inputs), [name], **attributes)
        )
        return name

    def name_of(self, value):
        if self.is_variable(value):
            return self.names[value]
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(torch.as_tensor(value).numpy(), name))
        return name


def onnx_dtype(tensor):
    return helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)


def same(op_type):
    return lambda c, *inputs: c.add(op_type, *inputs)


def binary(op_type):
    def handler(c, a, b):
        dtype = torch.result_type(a, b)  # ONNX wants a number to have the tensor's dtype
        return c.add(op_type, torch.as_tensor(a, dtype=dtype), torch.as_tensor(b, dtype=dtype))

    return handler


def reshape(c, x, *_):
    return c.add("Reshape", x, list(c.value.shape))


def pad(c, x, amounts, value=0.0):
    before, after = (([0] * x.dim() + amounts[i::2][::-1])[-x.dim() :] for i in (0, 1))
    return c.add("Pad", x, before + after, float(value))


def window(stride, padding, dilation):
    return {"strides": stride, "pads": padding * 2, "dilations": dilation}


def conv(c, layer, x):
    attributes = window(layer.stride, layer.padding, layer.dilation)
    return c.add("Conv", x, layer.weight, layer.bias, group=layer.groups, **attributes)


def deform_conv(c, x, offset, weight, bias, stride, padding, dilation, mask):
    return c.add(
        "DeformConv",
        *(x, weight, offset, bias, mask),
        group=x.shape[1] // weight.shape[1],
        offset_group=mask.shape[1] // weight[0, 0].numel(),
        **window(stride, padding, dilation),
    )


HANDLERS = {
    nn.Conv2d: conv,
    torch.relu: same("Relu"),
    torch.sigmoid: same("Sigmoid"),
    # If the target has a deformable layer of its own, this one handler is enough.
    deform_compat.deform_conv2d: deform_conv,
    # If it has none, lower() the graph and handle these.
    aten._to_copy.default: lambda c, x: c.add("Cast", x, to=onnx_dtype(c.value)),
    aten.abs.default: same("Abs"),
    aten.add.Tensor: binary("Add"),
    aten.alias.default: same("Identity"),
    aten.bmm.default: same("MatMul"),
    aten.cat.default: lambda c, parts, axis=0: c.add("Concat", *parts, axis=axis),
    aten.clone.default: same("Identity"),
    aten.constant_pad_nd.default: pad,
    aten.embedding.default: same("Gather"),
    aten.expand.default: lambda c, x, *_: c.add("Expand", x, list(c.value.shape)),
    aten.floor.default: same("Floor"),
    aten.gt.Scalar: binary("Greater"),
    aten.gt.Tensor: binary("Greater"),
    aten.logical_and.default: same("And"),
    aten.lt.Tensor: binary("Less"),
    aten.mul.Tensor: binary("Mul"),
    aten.permute.default: lambda c, x, axes: c.add("Transpose", x, perm=axes),
    aten.slice.Tensor: lambda c, x, axis, a, b, step=1: c.add("Slice", x, [a], [b], [axis], [step]),
    aten.sub.Tensor: binary("Sub"),
    aten.sum.dim_IntList: lambda c, x, axes: c.add("ReduceSum", x, axes, keepdims=0),
    aten.unsqueeze.default: reshape,
    aten.view.default: reshape,
    aten.where.self: same("Where"),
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
    example, fresh = torch.randn(2, 3, 16, 20), torch.randn(2, 3, 16, 20)

    traced = fx.symbolic_trace(model)
    lowered = deform_compat.export.lower(traced, (example,))
    for label, module in (("traced", traced), ("lowered", lowered)):
        file = convert(module, example)
        session = onnxruntime.InferenceSession(file.SerializeToString())
        output = torch.from_numpy(session.run(None, {"input": fresh.numpy()})[0])
        error = float((output - model(fresh)).abs().max())
        print(f"{label}: {len(file.graph.node)} ONNX nodes, largest error {error:.1e}")
        if not error < 1e-5:
            raise SystemExit("The converted model does not match PyTorch.")


if __name__ == "__main__":
    main()
