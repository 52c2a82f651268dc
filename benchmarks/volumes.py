"""A volume's scratch memory in training, and how time and memory grow with its voxels. Linux."""

import multiprocessing
from collections.abc import Callable
from timeit import timeit
from typing import NamedTuple

import torch
from memory import MIB, peak_rise

import deform_compat

ROUNDS = 3


class Layer(NamedTuple):
    """A 3x3x3 convolution of one volume, at two sizes."""

    channels: int
    size: tuple[int, int, int]
    tenfold_size: tuple[int, int, int]


LAYERS = {
    "scan, 4 channels": Layer(4, (32, 128, 128), (80, 256, 256)),
    "scan, 16 channels": Layer(16, (32, 64, 64), (80, 128, 128)),
    "video, 64 channels": Layer(64, (7, 64, 128), (7, 256, 320)),
}


class Memory(NamedTuple):
    """In MiB."""

    peak: float
    scratch: float  # The peak, less the output and the gradients.
    offsets: float


def training_step(channels: int, size: tuple[int, ...]) -> Callable[[], list[torch.Tensor]]:
    """The step gives the output, and the gradients of the input, the offset and the weight."""
    input = torch.randn(1, channels, *size, requires_grad=True)
    offset = torch.empty(1, 81, *size).uniform_(-2, 2).requires_grad_()
    weight = torch.randn(channels, channels, 3, 3, 3, requires_grad=True)
    grad = torch.randn_like(input)

    def step() -> list[torch.Tensor]:
        output = deform_compat.deform_conv3d(input, offset, weight, padding=1)
        return [output, *torch.autograd.grad(output, (input, offset, weight), grad)]

    return step


def measure_memory(backend: str, channels: int, size: tuple[int, ...]) -> Memory:
    """For a fresh process."""
    deform_compat.patch(backend=backend)
    training_step(channels, (4, 8, 8))()  # This loads the code.
    peak, results = peak_rise(training_step(channels, size))
    _, _, grad_offset, _ = results
    scratch = peak - sum(result.nbytes for result in results) / MIB
    return Memory(peak, scratch, offsets=grad_offset.nbytes / MIB)


def measure_growth(backend: str, layer: Layer) -> float:
    """The median. Small steps are timed around each large one, as the machine's speed may drift."""
    deform_compat.patch(backend=backend)
    small = training_step(layer.channels, layer.size)
    large = training_step(layer.channels, layer.tenfold_size)
    small()
    ratios = []
    for _ in range(ROUNDS):
        before = timeit(small, number=2)
        tenfold = timeit(large, number=1)
        after = timeit(small, number=2)
        ratios.append(tenfold / (before + after) * 4)
    return sorted(ratios)[ROUNDS // 2]


def memory_in_new_process(backend: str, channels: int, size: tuple[int, ...]) -> Memory:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure_memory, (backend, channels, size))


def main() -> None:
    print("Scratch over the offsets' size, at both sizes; and the growth at ten times the voxels")
    # On the wider layers, portable would take many minutes.
    for backend, names in {"cpu": LAYERS, "portable": ["scan, 4 channels"]}.items():
        for name in names:
            layer = LAYERS[name]
            small = memory_in_new_process(backend, layer.channels, layer.size)
            large = memory_in_new_process(backend, layer.channels, layer.tenfold_size)
            print(
                f"{backend:9}{name:19} scratch {small.scratch / small.offsets:.2f} and "
                f"{large.scratch / large.offsets:.2f}, peak memory {large.peak / small.peak:.1f} "
                f"times, time {measure_growth(backend, layer):.1f} times",
                flush=True,
            )


if __name__ == "__main__":
    main()
