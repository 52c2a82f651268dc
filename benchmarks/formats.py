"""Times the cpu back end's convolution in each format beside conv2d in the same, in one run."""

import statistics

import torch

from deform_compat.cli.benchmarking.contenders import channels_last, contenders, task_of
from deform_compat.cli.benchmarking.layers import MODELS
from deform_compat.cli.benchmarking.timing import time_tasks
from deform_compat.operators.calls import converted
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvCall

FORMATS = {
    "float32": torch.Tensor.float,
    "channels_last": channels_last,
    "bfloat16": torch.Tensor.bfloat16,
    "float16": torch.Tensor.half,
}


def formats_for_conv2d() -> list[str]:
    """Without the processor's instructions for a half type, conv2d takes minutes in it."""
    formats = ["float32", "channels_last"]
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        formats.append("bfloat16")
    return formats


def ratios_of(call: ConvCall) -> dict[str, float]:
    """Each format's time over conv2d's in the same format, and over our own in float32."""
    with_conv2d = formats_for_conv2d()
    tasks = {}
    for name, convert in FORMATS.items():
        found = contenders(converted(call, convert), backward=False)
        tasks[name] = task_of(found["cpu"], backward=False)
        if name in with_conv2d:
            tasks[f"conv2d {name}"] = task_of(found["conv2d"], backward=False)
    timings = time_tasks(tasks, torch.device("cpu"))
    times = {name: timing.milliseconds for name, timing in timings.items()}

    ratios = {f"{name}/conv2d": times[name] / times[f"conv2d {name}"] for name in with_conv2d}
    for name in FORMATS:
        if name != "float32":
            ratios[f"{name}/float32"] = times[name] / times["float32"]
    return ratios


def main() -> None:
    over_all_layers: dict[str, list[float]] = {}
    for layer, options in MODELS["conv"].items():
        ratios = ratios_of(CONV.sample(**options))
        row = " ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
        print(f"{layer:22} {row}", flush=True)
        for name, ratio in ratios.items():
            over_all_layers.setdefault(name, []).append(ratio)
    for name, found in over_all_layers.items():
        mean = statistics.geometric_mean(found)
        print(f"{name}: geometric mean {mean:.2f}, largest {max(found):.2f}")


if __name__ == "__main__":
    main()
