"""Peak memory of one forward on a large layer, each in a fresh process. Linux only."""

import multiprocessing
import re
import time
from pathlib import Path

import torch
import torchvision

import deform_compat

MIB = 1 << 20


def resident(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def measure(backend: str, batch: int) -> tuple[float, float, float]:
    """The rise in peak memory and the output's size, in MiB, and the best time in seconds."""
    if backend != "stock":
        deform_compat.patch(backend=backend)
    weight = torch.randn(256, 64, 7, 7)

    def prepare(images: int, size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return tuple(torch.randn(images, channels, size, size) for channels in (64, 98, 49))

    def forward(input: torch.Tensor, offset: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return torchvision.ops.deform_conv2d(input, offset, weight, padding=3, mask=mask)

    forward(*prepare(1, 8))  # loads the code
    tensors = prepare(batch, 256)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    output_size = forward(*tensors).nbytes / MIB
    rise = resident("VmHWM") - before
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        forward(*tensors)
        seconds.append(time.perf_counter() - start)
    return rise, output_size, min(seconds)


if __name__ == "__main__":
    print("Nx64x256x256 to 256 channels, 7x7, float32")
    for backend, batch in [("stock", 1), ("portable", 1), ("cpu", 1), ("cpu", 10)]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rise, output, seconds = pool.apply(measure, (backend, batch))
        print(
            f"{backend:9} batch {batch:2}: peak rises {rise:5.0f} MiB, of which scratch "
            f"{rise - output:4.0f} MiB; {seconds:.2f} s"
        )
