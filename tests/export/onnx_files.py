"""Exports a model with either exporter, and runs the file."""

import inspect
import io
import warnings

import pytest
import torch

import deform_compat
from tests.export import models, sessions

onnx = pytest.importorskip("onnx", reason="onnx is not installed")
onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")

_HAS_TWO_EXPORTERS = "dynamo" in inspect.signature(torch.onnx.export).parameters
WITHOUT_DYNAMO = {"dynamo": False} if _HAS_TWO_EXPORTERS else {}


def legacy(model, opset, example=None, dynamic=True):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Constant folding|.*legacy TorchScript|.*will be removed")
        torch.onnx.export(
            model,
            (models.image(model) if example is None else example,),
            file,
            opset_version=opset,
            input_names=["x"],
            dynamic_axes={"x": {0: "n", 2: "h", 3: "w"}} if dynamic else None,
            **WITHOUT_DYNAMO,
        )
    return onnx.load_from_string(file.getvalue())


def default(model, opset, example=None, dynamic=True, **options):
    pytest.importorskip("onnxscript", reason="onnxscript is not installed")
    if torch.__version__ < "2.9":
        pytest.skip("the exporter built on torch.export is the default from torch 2.9")
    return torch.onnx.export(
        model,
        (models.image(model) if example is None else example,),
        opset_version=opset,
        input_names=["x"],
        dynamic_shapes=({0: "n", 2: "h", 3: "w"},) if dynamic else None,
        verbose=False,
        **options,
    ).model_proto


def count(file, op_type):
    return sum(node.op_type == op_type for node in file.graph.node)


def runner(file):
    """The checked file as a function, in ONNX Runtime."""
    onnx.checker.check_model(file, full_check=True)
    functions = {(function.domain, function.name) for function in file.functions}
    assert all(not n.domain or (n.domain, n.op_type) in functions for n in file.graph.node)
    version = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    if count(file, "DeformConv") and version < (1, 25):
        pytest.skip("ONNX Runtime runs DeformConv from version 1.25")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        file.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def run_with_library(file, feed):
    """The first output, and the types of the nodes that our kernel ran."""
    arrays = {name: tensor.numpy() for name, tensor in feed.items()}
    library = deform_compat.export.onnxruntime_library()
    output, ran = sessions.run(file.SerializeToString(), arrays, library)
    return torch.from_numpy(output), ran
