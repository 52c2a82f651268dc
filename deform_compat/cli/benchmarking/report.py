"""Runs a benchmark layer by layer, and prints each layer's line as it finishes."""

from __future__ import annotations

import platform
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TextIO

import torch

import deform_compat
from deform_compat.cli.benchmarking.contenders import channels_last, contenders, task_of
from deform_compat.cli.benchmarking.layers import Layers
from deform_compat.cli.benchmarking.timing import Task, Timing, time_tasks
from deform_compat.core.device import device_named
from deform_compat.core.dtypes import dtype_name
from deform_compat.operators.base import AnyOperator, Call
from deform_compat.operators.calls import converted

# The two kinds of pass.
FORWARD = "forward"
TRAINING = "forward+backward"

Peers = Callable[[Call], Mapping[str, Task]]


class _Row(NamedTuple):
    layer: str
    direction: str  # FORWARD or TRAINING
    contender: str
    timing: Timing
    ratio: float  # of its time to the baseline's

    def as_json(self) -> dict[str, object]:
        return {
            "layer": self.layer,
            "pass": self.direction,
            "contender": self.contender,
            **self.timing._asdict(),
            "ratio": self.ratio,
        }

    def cell(self) -> str:
        return f"{self.contender} {self.timing.milliseconds:8.2f} ({self.ratio:5.3g})"


def run_benchmark(
    operator: AnyOperator,
    layers: Layers,
    device: torch.device,
    dtype: torch.dtype,
    passes: Sequence[str],
    progress: TextIO,
    peers: Peers | None = None,
    in_channels_last: bool = False,
) -> dict[str, object]:
    """Prints a table to ``progress``, and returns the same figures as a JSON document.

    ``peers`` gives other libraries' forward passes, to be timed in the same turns.
    """
    conditions = environment(device, dtype)
    if in_channels_last:
        conditions["layout"] = "channels_last"
    print(", ".join(f"{name} {value}" for name, value in conditions.items()), file=progress)

    rows: list[_Row] = []
    means = {}
    for direction in passes:
        print(f"\n{direction}: milliseconds (multiple of the first column)", file=progress)
        rows_of_pass = []
        for layer, options in layers.items():
            call = operator.sample(**options, dtype=dtype, device=device)
            if in_channels_last:
                call = converted(call, channels_last)
            rows_of_layer = _time_layer(layer, call, direction, device, peers)
            _print_line(layer, [row.cell() for row in rows_of_layer], progress)
            rows_of_pass += rows_of_layer
        means[direction] = _geometric_means(rows_of_pass)
        cells = [f"{name} {'':8} ({mean:5.3g})" for name, mean in means[direction].items()]
        _print_line("geometric mean", cells, progress)
        rows += rows_of_pass
    return {
        "environment": conditions,
        "layers": [{"name": name, **options} for name, options in layers.items()],
        "rows": [row.as_json() for row in rows],
        "geometric_means": means,
    }


def _time_layer(
    layer: str, call: Call, direction: str, device: torch.device, peers: Peers | None
) -> list[_Row]:
    backward = direction == TRAINING
    tasks = {}
    for name, contender in contenders(call, backward).items():
        tasks[name] = task_of(contender, backward)
    if peers is not None and not backward:
        tasks.update(peers(call))
    timings = time_tasks(tasks, device)
    baseline = next(iter(timings.values()))  # It is the first contender.
    return [
        _Row(layer, direction, name, timing, ratio=timing.milliseconds / baseline.milliseconds)
        for name, timing in timings.items()
    ]


def _print_line(title: str, cells: Sequence[str], progress: TextIO) -> None:
    print(f"{title:24}", "  ".join(cells), file=progress, flush=True)


def _geometric_means(rows: Sequence[_Row]) -> dict[str, float]:
    """Only for the contenders that ran every layer, or the means could not be compared."""
    layer_count = len({row.layer for row in rows})
    ratios_by_contender = defaultdict(list)
    for row in rows:
        ratios_by_contender[row.contender].append(row.ratio)
    return {
        contender: statistics.geometric_mean(ratios)
        for contender, ratios in ratios_by_contender.items()
        if len(ratios) == layer_count
    }


def environment(device: torch.device, dtype: torch.dtype) -> dict[str, object]:
    """What a reader needs to know beside the figures."""
    return {
        "device": str(device),
        "hardware": _hardware(device),
        "threads": torch.get_num_threads(),
        "dtype": dtype_name(dtype),
        "torch": str(torch.__version__),
        "deform_compat": deform_compat.__version__,
    }


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{_processor()} ({torch.backends.cpu.get_cpu_capability()})"
    module = device_named(device.type).module
    if hasattr(module, "get_device_name"):
        return str(module.get_device_name(device))
    return device.type


def _processor() -> str:
    with suppress(OSError):  # Only Linux has this file.
        match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        if match:
            return match.group(1)
    return platform.processor() or platform.machine()
