"""Runs the real Torch-TensorRT planner on the stand-in, and prints what it planned as JSON.

Usage: python -m tests.export.tensorrt_planner import-first | patch-first
"""

import json
import sys

import torch

import deform_compat
from tests.export import models
from tests.export.tensorrt_stand_in import import_torch_tensorrt

OPTIONS = {"dryrun": True, "min_block_size": 1}


def describe(planned):
    """A dry run leaves each would-be engine as a graph of the operators that it would hold."""
    engines = [name for name, _ in planned.named_children() if name.startswith("_run_on_acc")]
    outside = [
        str(node.target)
        for node in planned.graph.nodes
        if node.op.startswith("call") and node.target not in engines
    ]
    return {"engines": len(engines), "outside": outside}


def error(compiled, model, shapes):
    with torch.no_grad():
        images = [models.image(model, shape) for shape in shapes]
        return max(float((compiled(x) - model(x)).abs().max()) for x in images)


def plan(torch_tensorrt, model, shape=models.TRACED, dynamic=False):
    example = models.image(model, shape)
    if dynamic:
        example = torch_tensorrt.Input(
            min_shape=(1, model.channels, 6, 6),
            opt_shape=example.shape,
            max_shape=(4, model.channels, 32, 32),
        )
    try:
        planned = torch_tensorrt.compile(
            model, ir="dynamo", inputs=[example], require_full_compilation=True, **OPTIONS
        )
    except AssertionError as refusal:
        return {"refused": str(refusal)}
    shapes = models.OTHER_SHAPES if dynamic else [shape]
    return {**describe(planned), "error": error(planned, model, shapes)}


def plan_with_torch_compile(model):
    from torch_tensorrt.dynamo.backend.backends import torch_tensorrt_backend

    graphs = []

    def backend(graph, inputs):
        options = {**OPTIONS, "pass_through_build_failures": True}
        graphs.append(torch_tensorrt_backend(graph, inputs, options=options))
        return graphs[-1]

    difference = error(
        torch.compile(model, backend=backend, fullgraph=True), model, [models.TRACED]
    )
    return {**describe(graphs[0]), "error": difference}


def import_first():
    torch_tensorrt = import_torch_tensorrt()
    pointwise = models.build(models.Pointwise)
    yield "before", plan(torch_tensorrt, pointwise, (1, 4, 4))
    with deform_compat.patched():
        yield "pointwise", plan(torch_tensorrt, pointwise, (1, 4, 4))
        yield "dynamic", plan(torch_tensorrt, models.build(models.Modulated), dynamic=True)
    yield "after", plan(torch_tensorrt, pointwise, (1, 4, 4))


def patch_first():
    deform_compat.patch(extensions=True)
    torch_tensorrt = import_torch_tensorrt()
    yield "early name", plan(torch_tensorrt, models.build(models.EarlyName))
    yield "supplied", plan(torch_tensorrt, models.build(models.Supplied))
    yield "attention", plan(torch_tensorrt, models.build(models.Attending))
    yield "torch.compile", plan_with_torch_compile(models.build(models.Supplied))


if __name__ == "__main__":
    order = {"import-first": import_first, "patch-first": patch_first}[sys.argv[1]]
    print(json.dumps(dict(order())))
