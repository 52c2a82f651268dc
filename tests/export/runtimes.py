"""Hands a lowered program or an ONNX file to a runtime of tests/requirements-exports.txt."""

import sys

import torch


def core_ml_operations(program, **options):
    """Only macOS can run the result."""
    import coremltools

    target = coremltools.target.iOS17
    converted = coremltools.convert(program, minimum_deployment_target=target, **options)
    return list(converted._mil_program.functions["main"].operations)


def in_executorch(program, xnnpack=False):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    partitioners = [XnnpackPartitioner()] if xnnpack else None
    edge = to_edge_transform_and_lower(program, partitioner=partitioners)
    assert ("executorch_call_delegate" in edge.exported_program().graph_module.code) == xnnpack
    loaded = Runtime.get().load_program(edge.to_executorch().buffer)
    return lambda x: loaded.load_method("forward").execute([x])[0]


def in_openvino(program_or_file):
    sys.modules.setdefault("openvino_telemetry", None)  # It would report the import.
    import openvino

    if isinstance(program_or_file, torch.export.ExportedProgram):
        graph = openvino.convert_model(program_or_file)
    else:
        graph = openvino.Core().read_model(program_or_file.SerializeToString())
    compiled = openvino.Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda x: compiled(x.numpy())[0]
