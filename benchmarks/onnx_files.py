"""Exports a function to ONNX, and makes a task that runs the file in ONNX Runtime."""

import io

import onnxruntime
import torch

from deform_compat.operators.calls import by_name

CONSTANTS = ("weight", "bias", "spatial_shapes")


def exported(function, tensors, opset, dynamo):
    class Layer(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    model = function if isinstance(function, torch.nn.Module) else Layer()
    if dynamo:
        program = torch.onnx.export(model, tuple(tensors), opset_version=opset, verbose=False)
        return program.model_proto.SerializeToString()
    file = io.BytesIO()
    torch.onnx.export(model, tuple(tensors), file, opset_version=opset, dynamo=False)
    return file.getvalue()


def task(file, tensors, library=None):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # it would slow the next
    if library is not None:
        options.register_custom_ops_library(library)
    session = onnxruntime.InferenceSession(file, options)
    feed = {one.name: t.numpy() for one, t in zip(session.get_inputs(), tensors)}
    return lambda: session.run(None, feed)[0]


def as_layer(function, call):
    """A public function's call as a function of the tensors that vary, and those tensors."""
    inputs = {name: t for name, t in by_name(call).items() if name not in CONSTANTS}
    options = call.operator.options_of(call)._asdict()
    options = {k: v for k, v in options.items() if k not in ("zero_edge", "fast", "skips_nan")}

    def layer(*tensors):
        return function(**{**by_name(call), **dict(zip(inputs, tensors))}, **options)

    return layer, tuple(inputs.values())
