"""The same convolution in ONNX Runtime and OpenVINO, with its weights prepared beforehand."""

import sys

import onnx
import onnxruntime
import torch

from deform_compat.checking.comparison import relative_error
from deform_compat.cli.benchmarking.timing import Task
from deform_compat.operators.base import Call
from deform_compat.operators.conv.call import ConvCall
from deform_compat.portable.conv import PortableConv

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report the import
import openvino  # noqa: E402

NAMES = ("onnxruntime", "openvino")
VERSIONS = {"onnxruntime": onnxruntime.__version__, "openvino": openvino.__version__.split("-")[0]}


def peer_tasks(call: Call) -> dict[str, Task]:
    """Each is checked first, so that no wrong result is timed."""
    assert isinstance(call, ConvCall)
    tensors = {"input": call.input, "offset": call.offset, "mask": call.mask}
    feed = {name: tensor.numpy() for name, tensor in tensors.items() if tensor is not None}
    model, threads = _model(call, feed), torch.get_num_threads()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    core = openvino.Core()
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(core.read_model(model), "CPU", config).create_infer_request()

    tasks = {
        "onnxruntime": lambda: session.run(None, feed)[0],
        "openvino": lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0],
    }
    expected = PortableConv().forward(call)
    for name, task in tasks.items():
        error = relative_error(torch.from_numpy(task()), expected)
        if error > 1e-3:
            raise RuntimeError(f"{name} is off by {error:.2g}")
    return tasks


def _model(call: ConvCall, feed: dict) -> bytes:
    helper, float32 = onnx.helper, onnx.TensorProto.FLOAT
    node = helper.make_node(
        "DeformConv",
        ["input", "weight", "offset", "bias"] + ["mask"] * ("mask" in feed),
        ["output"],
        kernel_shape=call.window.kernel,
        strides=call.window.stride,
        pads=call.window.padding * 2,
        dilations=call.window.dilation,
        group=call.groups,
        offset_group=call.offset_groups,
    )
    graph = helper.make_graph(
        [node],
        "deform_conv",
        [helper.make_tensor_value_info(name, float32, value.shape) for name, value in feed.items()],
        [helper.make_tensor_value_info("output", float32, call.output_shape)],
        [onnx.numpy_helper.from_array(getattr(call, n).numpy(), n) for n in ("weight", "bias")],
    )
    opsets = [helper.make_opsetid("", 19)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
