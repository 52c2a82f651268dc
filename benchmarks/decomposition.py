"""Times each exported decomposition in ONNX Runtime, beside what a user would export without us.

That is the GridSample form, or the DeformConv node. The layers are those of `bench`, for one image.
"""

import argparse
import io
import statistics
import timeit
import warnings

import numpy
import onnxruntime
import torch

import deform_compat
from deform_compat.cli.benchmarking.baselines import BASELINES
from deform_compat.cli.benchmarking.layers import MODELS
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.operators.calls import by_name

CONSTANTS = ("weight", "bias", "spatial_shapes")


def task(function, tensors, opset, dynamo):
    class Layer(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    file = io.BytesIO()
    if dynamo:
        program = torch.onnx.export(Layer(), tuple(tensors), opset_version=opset, verbose=False)
        file.write(program.model_proto.SerializeToString())
    else:
        torch.onnx.export(Layer(), tuple(tensors), file, opset_version=opset, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # it would slow the next
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    feed = {one.name: t.numpy() for one, t in zip(session.get_inputs(), tensors)}
    return lambda: session.run(None, feed)[0]


def ratio(function, call, dynamo):
    """Ours over the baseline's time. They take turns."""
    inputs = {name: t for name, t in by_name(call).items() if name not in CONSTANTS}
    options = call.operator.options_of(call)._asdict()
    options = {k: v for k, v in options.items() if k not in ("zero_edge", "fast", "skips_nan")}

    def layer(*tensors):
        return function(**{**by_name(call), **dict(zip(inputs, tensors))}, **options)

    ours = task(layer, inputs.values(), 18, dynamo)
    if call.operator.short_name == "conv":
        theirs = task(layer, inputs.values(), 19, dynamo)
    else:
        theirs = task(*BASELINES[call.operator.short_name].make(call), 18, dynamo)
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
