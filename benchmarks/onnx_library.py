"""Times our kernel in ONNX Runtime, beside the GridSample form and a stock session.

The layers are those of `bench`, for one image. The whole models are those of whole_models.py.
"""

import argparse
import statistics
import timeit
import warnings

import numpy
import onnxruntime
import torch
import whole_models
from onnx_files import as_layer, exported, task

import deform_compat
from deform_compat.cli.benchmarking.baselines import BASELINES
from deform_compat.cli.benchmarking.layers import MODELS
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.export import as_functions, force_decomposition, onnxruntime_library

OPSET = 18
ROUNDS = 8
WHOLE_MODELS = {
    "Deformable-DETR": (whole_models.deformable_detr, (800, 1066), "last_hidden_state"),
    "Mask2Former": (whole_models.mask2former, (800, 800), "transformer_decoder_last_hidden_state"),
}


def contenders(model, inputs, dynamo):
    """Our three ways to run a model, which must agree."""
    with force_decomposition():
        decomposed = exported(model, inputs, OPSET, dynamo)
    with as_functions():
        functions = exported(model, inputs, OPSET, dynamo)
    assert b"GridSample" not in decomposed + functions
    tasks = {
        "decomposition": task(decomposed, inputs),
        "stock": task(functions, inputs),
        "library": task(functions, inputs, onnxruntime_library()),
    }
    for name in ("stock", "library"):
        numpy.testing.assert_allclose(tasks[name](), tasks["decomposition"](), atol=1e-3)
    return tasks


def best_seconds(tasks):
    """They take turns. Each turn has two calls, since the first finds a cold cache."""
    rounds = [
        {name: min(timeit.repeat(run, number=1, repeat=2)) for name, run in tasks.items()}
        for _ in range(ROUNDS)
    ]
    return {name: min(times[name] for times in rounds) for name in tasks}


def ratios_of(seconds):
    return {
        "GridSample / library": seconds["grid_sample"] / seconds["library"],
        "stock / decomposition": seconds["stock"] / seconds["decomposition"],
        "stock / GridSample": seconds["stock"] / seconds["grid_sample"],
    }


def show(name, ratios):
    print(f"{name:28}", *[f"{what} {ratio:5.2f}" for what, ratio in ratios.items()], flush=True)


def time_layers(function, operator, dynamo):
    rows = []
    for name, options in MODELS[operator.short_name].items():
        call = operator.sample(**{**options, "batch": 1})
        tasks = contenders(*as_layer(function, call), dynamo)
        baseline, tensors = BASELINES[operator.short_name].make(call)
        tasks["grid_sample"] = task(exported(baseline, tensors, OPSET, dynamo), tensors)
        rows.append(ratios_of(best_seconds(tasks)))
        show(name, rows[-1])
    means = {what: statistics.geometric_mean(row[what] for row in rows) for what in rows[0]}
    show(f"{operator.short_name}, geometric mean", means)


class OneOutput(torch.nn.Module):
    def __init__(self, model, output):
        super().__init__()
        self.model, self.output = model, output

    def forward(self, image):
        return self.model(pixel_values=image)[self.output]


def time_whole_model(name, dynamo):
    build, size, output = WHOLE_MODELS[name]
    torch.manual_seed(0)
    model = OneOutput(whole_models.with_offsets(build()[0]), output).eval()
    inputs = (torch.randn(1, 3, *size),)
    deform_compat.unpatch()
    usual = exported(model, inputs, OPSET, dynamo)
    assert b"GridSample" in usual
    deform_compat.patch(fast=True)
    tasks = {**contenders(model, inputs, dynamo), "grid_sample": task(usual, inputs)}
    numpy.testing.assert_allclose(tasks["library"](), tasks["grid_sample"](), atol=1e-3)
    show(name, ratios_of(best_seconds(tasks)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["attention", "aggregate", *WHOLE_MODELS])
    parser.add_argument("--legacy", action="store_true", help="export with dynamo=False")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"ONNX Runtime {onnxruntime.__version__}. 'stock' is the same file without the library.")
    with torch.no_grad():
        for function, operator in FUNCTIONS.items():
            if operator.short_name in arguments.names:
                time_layers(function, operator, dynamo=not arguments.legacy)
        for name in WHOLE_MODELS:
            if name in arguments.names:
                time_whole_model(name, dynamo=not arguments.legacy)


if __name__ == "__main__":
    main()
