"""Measures what ``cuda_as`` adds to calls that ask nothing of CUDA, on one thread.

The runs with and without the setting take turns in one process, and the medians are printed.
"""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable

import torch
import torchvision

import deform_compat

ROUNDS = 41
SECONDS_PER_SAMPLE = 0.01


def cases() -> dict[str, Callable[[], object]]:
    x = torch.ones(4)
    input, offset, weight = torch.rand(1, 2, 3, 3), torch.rand(1, 18, 3, 3), torch.rand(2, 2, 3, 3)
    trained = weight.clone().requires_grad_()
    grad = torch.ones(1, 2, 3, 3)
    network = torchvision.models.resnet18()
    optimizer = torch.optim.AdamW(network.parameters())
    images = torch.rand(2, 3, 32, 32)

    def convolve(weight: torch.Tensor) -> torch.Tensor:
        return torchvision.ops.deform_conv2d(input, offset, weight, padding=1)

    def train() -> None:
        optimizer.zero_grad()
        network(images).sum().backward()
        optimizer.step()

    return {
        "`x + x`": lambda: x + x,
        "A tiny deformable call": lambda: convolve(weight),
        "The same, with its backward": lambda: convolve(trained).backward(grad),
        "A training step of ResNet-18 on 2x3x32x32": train,
        "`torch.zeros(4)`": lambda: torch.zeros(4),
        "`x.to(torch.float64)`": lambda: x.to(torch.float64),
    }


def microseconds(call: Callable[[], object], cuda_as: str | None) -> float:
    deform_compat.patch(fast=True, cuda_as=cuda_as)
    call()  # The first call after a patch finds its route.
    number = max(1, int(SECONDS_PER_SAMPLE / timeit.timeit(call, number=1)))
    return timeit.timeit(call, number=number) / number * 1e6


def main() -> None:
    torch.set_num_threads(1)
    print("| Call | Without, µs | With, µs | Ratio |\n|---|---|---|---|")
    for name, call in cases().items():
        off = []
        on = []
        for _ in range(ROUNDS):
            off.append(microseconds(call, None))
            on.append(microseconds(call, "cpu"))
        ratio = statistics.median(ours / theirs for ours, theirs in zip(on, off))
        print(
            f"| {name} | {statistics.median(off):.1f} | {statistics.median(on):.1f} | {ratio:.2f} |"
        )


if __name__ == "__main__":
    main()
