"""Peak memory and total CPU time of the cpu back end on one image, by number of threads. Linux."""

import multiprocessing
import os
import time
from typing import NamedTuple

import torch
from memory import peak_rise

from deform_compat.dispatch.routing import load_backend
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.base import differentiable
from deform_compat.operators.conv.samples import random_conv

COUNTS = (2, 16, 64)
CALLS = {
    "convolution": lambda size: random_conv(64, 64, batch=1, size=size),
    "aggregation, 4 groups": lambda size: random_aggregate(64, 4, batch=1, size=size),
    "aggregation, 1 group": lambda size: random_aggregate(64, 1, batch=1, size=size),
    "attention": lambda size: random_attention(
        batch=1, queries=None, levels=[(size, size)], heads=2, depth=32
    ),
}


class Cost(NamedTuple):
    """Each for the forward and for the backward."""

    mib: list[float]
    seconds: list[float]


def measure(name: str, size: int, repeats: int = 1) -> Cost:
    call = CALLS[name](size)
    backend, grad = load_backend(call.operator, "cpu"), torch.ones(call.output_shape)
    backend.forward(CALLS[name](8))  # loads the code
    cost = Cost([], [])
    for step in (
        lambda: backend.forward(call),
        lambda: backend.backward(call, grad, differentiable(call)),
    ):
        times = []
        for repeat in range(repeats):
            start = time.process_time()
            step() if repeat else cost.mib.append(peak_rise(step)[0])
            times.append(time.process_time() - start)
        cost.seconds.append(min(times))
    return cost


if __name__ == "__main__":
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # a spinning thread would count as work
    print(f"64x512x512, float32. MiB and CPU ms at {COUNTS} threads")
    for name in CALLS:
        costs = []
        for count in COUNTS:
            with multiprocessing.get_context("spawn").Pool(1, torch.set_num_threads, [count]) as p:
                costs.append(p.apply(measure, (name, 512, 6)))
        for index, step in enumerate(("forward", "backward")):
            print(
                f"{name:22} {step:9}",
                *(f"{cost.mib[index]:5.0f}" for cost in costs),
                " |",
                *(f"{cost.seconds[index] * 1e3:5.0f}" for cost in costs),
                f"({costs[-1].seconds[index] / costs[0].seconds[index]:.2f})",
                flush=True,
            )
