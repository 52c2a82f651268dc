"""Times the cpu back end's convolution in each format beside conv2d in the same, in one run."""

import statistics

import torch

from deform_compat.cli.benchmarking.contenders import channels_last, contenders, task_of
from deform_compat.cli.benchmarking.layers import MODELS
from deform_compat.cli.benchmarking.timing import time_tasks
from deform_compat.operators.base import converted
from deform_compat.operators.conv import CONV

FORMATS = {
    "float32": torch.Tensor.float,
    "channels_last": channels_last,
    "bfloat16": torch.Tensor.bfloat16,
    "float16": torch.Tensor.half,
}


def main() -> None:
    # Without the processor's instructions for a half type, conv2d takes minutes in it.
    slow = {"float16"} | (set() if torch.ops.mkldnn._is_mkldnn_bf16_supported() else {"bfloat16"})
    ratios: dict[str, list[float]] = {}
    for layer, options in MODELS["conv"].items():
        call, tasks = CONV.sample(**options), {}
        for name, convert in FORMATS.items():
            found = contenders(converted(call, convert), backward=False)
            tasks[name] = task_of(found["cpu"], backward=False)
            if name not in slow:
                tasks[f"conv2d {name}"] = task_of(found["conv2d"], backward=False)
        times = {n: t.milliseconds for n, t in time_tasks(tasks, torch.device("cpu")).items()}
        row = {f"{n}/conv2d": times[n] / times[f"conv2d {n}"] for n in FORMATS if n not in slow}
        row |= {f"{n}/float32": times[n] / times["float32"] for n in FORMATS if n != "float32"}
        print(f"{layer:22}", *(f"{n} {ratio:.2f}" for n, ratio in row.items()), flush=True)
        for name, ratio in row.items():
            ratios.setdefault(name, []).append(ratio)
    for name, found_ratios in ratios.items():
        mean = statistics.geometric_mean(found_ratios)
        print(f"{name}: geometric mean {mean:.2f}, largest {max(found_ratios):.2f}")


if __name__ == "__main__":
    main()
