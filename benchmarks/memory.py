"""Peak memory of one forward on a large layer, and how its time grows with the batch. Linux."""

import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path
from timeit import timeit
from typing import Any

import torch
import torchvision

import deform_compat

MIB = 1 << 20


def resident(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def peak_rise(step: Callable[[], Any]) -> tuple[float, Any]:
    """In MiB, with the step's result."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    result = step()
    return resident("VmHWM") - before, result


def forward_of(batch: int, size: int = 256) -> Callable[[], torch.Tensor]:
    input, offset, mask = (torch.randn(batch, channels, size, size) for channels in (64, 98, 49))
    weight = torch.randn(256, 64, 7, 7)
    return lambda: torchvision.ops.deform_conv2d(input, offset, weight, padding=3, mask=mask)


def measure_memory(backend: str, batch: int) -> tuple[float, float]:
    """The rise in peak memory and the output's size, in MiB. For a fresh process."""
    if backend != "stock":
        deform_compat.patch(backend=backend)
    forward_of(1, size=8)()  # loads the code
    rise, output = peak_rise(forward_of(batch))
    return rise, output.nbytes / MIB


def measure_growth() -> list[float]:
    """Ten single images are timed around each batch of ten, as the machine's speed may drift."""
    deform_compat.patch(backend="cpu")
    one, ten = forward_of(1), forward_of(10)
    one()
    ratios = []
    for _ in range(3):
        before, batch, after = timeit(one, number=5), timeit(ten, number=1), timeit(one, number=5)
        ratios.append(batch / (before + after) * 10)
    return sorted(ratios)


if __name__ == "__main__":
    print("Nx64x256x256 to 256 channels, 7x7, float32")
    for backend, batch in [("stock", 1), ("portable", 1), ("cpu", 1), ("cpu", 10)]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rise, output = pool.apply(measure_memory, (backend, batch))
        print(
            f"{backend:9} batch {batch:2}: peak rises {rise:.0f} MiB, scratch {rise - output:.0f}"
        )
    low, median, high = measure_growth()
    print(f"cpu at ten times the batch: {median:.1f} times the time ({low:.1f} to {high:.1f})")
