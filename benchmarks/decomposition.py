"""Times each exported decomposition in ONNX Runtime, beside what a user would export without us.

That is the GridSample form, or the DeformConv node. The layers are those of `bench`, for one image.
"""

import argparse
import statistics
import timeit
import warnings

import numpy
import onnxruntime
from onnx_files import as_layer, exported, task

import deform_compat
from deform_compat.cli.benchmarking.baselines import BASELINES
from deform_compat.cli.benchmarking.layers import MODELS
from deform_compat.dispatch.functions import FUNCTIONS


def ratio(function, call, dynamo):
    """Ours over the baseline's time. They take turns."""
    layer, inputs = as_layer(function, call)
    ours = task(exported(layer, inputs, 18, dynamo), inputs)
    if call.operator.short_name == "conv":
        theirs = task(exported(layer, inputs, 19, dynamo), inputs)
    else:
        baseline, tensors = BASELINES[call.operator.short_name].make(call)
        theirs = task(exported(baseline, tensors, 18, dynamo), tensors)
    if call.operator.short_name != "aggregate":  # whose baseline has another layout
        numpy.testing.assert_allclose(ours(), theirs(), atol=1e-3)
    rounds = [[timeit.timeit(run, number=1) for run in (ours, theirs)] for _ in range(5)]
    mine, other = map(min, zip(*rounds))
    return mine / other


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=["conv", "aggregate", "attention"])
    parser.add_argument("--legacy", action="store_true", help="export with dynamo=False")
    arguments = parser.parse_args()
    deform_compat.patch()
    warnings.simplefilter("ignore")
    print(f"ONNX Runtime {onnxruntime.__version__}: our time over the baseline's")
    for function, operator in FUNCTIONS.items():
        if operator.short_name in arguments.operators:
            ratios = {
                name: ratio(
                    function, operator.sample(**{**layer, "batch": 1}), not arguments.legacy
                )
                for name, layer in MODELS[operator.short_name].items()
            }
            print(f"{operator.name}: {statistics.geometric_mean(ratios.values()):.2f}")
            print(
                *[f"  {name} {value:.2f}" for name, value in ratios.items()], sep="\n", flush=True
            )


if __name__ == "__main__":
    main()
