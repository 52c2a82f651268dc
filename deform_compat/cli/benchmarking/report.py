"""Runs a benchmark layer by layer, printing each row as it finishes."""

from __future__ import annotations

import platform
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import torch

import deform_compat
from deform_compat.cli.benchmarking.contenders import channels_last, contenders, task_of
from deform_compat.cli.benchmarking.layers import Layers
from deform_compat.cli.benchmarking.timing import Task, time_tasks
from deform_compat.core.dtypes import dtype_name
from deform_compat.operators.base import AnyOperator, Call, converted

Row = dict[str, Any]
FORWARD, TRAINING = "forward", "forward+backward"


def run_benchmark(
    operator: AnyOperator,
    layers: Layers,
    device: torch.device,
    dtype: torch.dtype,
    passes: Sequence[str],
    progress: TextIO,
    peers: Callable[[Call], Mapping[str, Task]] | None = None,
    in_channels_last: bool = False,
) -> dict[str, Any]:
    """``peers`` gives other libraries' forward passes, to be timed in the same turns."""
    setting = environment(device, dtype) | ({"layout": "channels_last"} if in_channels_last else {})
    print(", ".join(f"{key} {value}" for key, value in setting.items()), file=progress)
    rows: list[Row] = []
    for direction in passes:
        print(f"\n{direction}: milliseconds (multiple of the first column)", file=progress)
        for layer, options in layers.items():
            call = operator.sample(**options, dtype=dtype, device=device)
            call = converted(call, channels_last) if in_channels_last else call
            backward = direction == TRAINING
            tasks = {k: task_of(one, backward) for k, one in contenders(call, backward).items()}
            if peers is not None and not backward:
                tasks.update(peers(call))
            timings = time_tasks(tasks, device)
            baseline = next(iter(timings.values())).milliseconds
            new = [
                {"layer": layer, "pass": direction, "contender": name}
                | timing._asdict()
                | {"ratio": timing.milliseconds / baseline}
                for name, timing in timings.items()
            ]
            cells = [f"{r['contender']} {r['milliseconds']:8.2f} ({r['ratio']:5.3g})" for r in new]
            print(f"{layer:24}", "  ".join(cells), file=progress, flush=True)
            rows += new
        means = geometric_means(rows, direction)
        cells = [f"{name} {'':8} ({mean:5.3g})" for name, mean in means.items()]
        print(f"{'geometric mean':24}", "  ".join(cells), file=progress, flush=True)
    return {
        "environment": setting,
        "layers": [{"name": name, **options} for name, options in layers.items()],
        "rows": rows,
        "geometric_means": {direction: geometric_means(rows, direction) for direction in passes},
    }


def geometric_means(rows: Sequence[Row], direction: str) -> dict[str, float]:
    """Only for contenders that ran every layer, or the means could not be compared."""
    ratios: dict[str, list[float]] = {}
    for row in rows:
        if row["pass"] == direction:
            ratios.setdefault(row["contender"], []).append(row["ratio"])
    count = max(map(len, ratios.values()))
    return {name: statistics.geometric_mean(v) for name, v in ratios.items() if len(v) == count}


def environment(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "device": str(device),
        "hardware": _hardware(device),
        "threads": torch.get_num_threads(),
        "dtype": dtype_name(dtype),
        "torch": str(torch.__version__),
        "deform_compat": deform_compat.__version__,
    }


def _hardware(device: torch.device) -> str:
    name = getattr(getattr(torch, device.type, None), "get_device_name", None)
    if device.type != "cpu":
        return str(name(device)) if name else device.type
    model = platform.processor() or platform.machine()
    with suppress(OSError):
        found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        model = found[1] if found else model
    return f"{model} ({torch.backends.cpu.get_cpu_capability()})"
