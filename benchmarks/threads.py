"""Peak memory and total CPU time of the cpu back end on one image, by number of threads. Linux."""

import multiprocessing
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from memory import peak_rise

from deform_compat.dispatch.routing import load_backend
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.calls import differentiable
from deform_compat.operators.conv.samples import random_conv

THREAD_COUNTS = (2, 16, 64)
SIZE = 512
REPEATS = 6
CALLS = {
    "convolution": lambda size: random_conv(64, 64, batch=1, size=size),
    "aggregation, 4 groups": lambda size: random_aggregate(64, 4, batch=1, size=size),
    "aggregation, 1 group": lambda size: random_aggregate(64, 1, batch=1, size=size),
    "attention": lambda size: random_attention(
        batch=1, queries=None, levels=[(size, size)], heads=2, depth=32
    ),
}


class Cost(NamedTuple):
    mib: float  # The rise in peak memory during the first repeat.
    seconds: float  # The CPU time of all threads in the quickest repeat.


def cost_of(work: Callable[[], object], repeats: int) -> Cost:
    start = time.process_time()
    mib, result = peak_rise(work)
    del result
    times = [time.process_time() - start]
    for _ in range(repeats - 1):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return Cost(mib, min(times))


def measure(name: str, size: int, repeats: int = 1) -> dict[str, Cost]:
    """The costs of the forward and of the backward."""
    call = CALLS[name](size)
    backend = load_backend(call.operator, "cpu")
    grad = torch.ones(call.output_shape)
    backend.forward(CALLS[name](8))  # This loads the code.
    return {
        "forward": cost_of(lambda: backend.forward(call), repeats),
        "backward": cost_of(lambda: backend.backward(call, grad, differentiable(call)), repeats),
    }


def measure_in_new_process(name: str, threads: int) -> dict[str, Cost]:
    context = multiprocessing.get_context("spawn")
    with context.Pool(1, initializer=torch.set_num_threads, initargs=[threads]) as pool:
        return pool.apply(measure, (name, SIZE, REPEATS))


def main() -> None:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # A spinning thread would count as work.
    print(f"64x{SIZE}x{SIZE}, float32. MiB and CPU ms at {THREAD_COUNTS} threads")
    for name in CALLS:
        measured = [measure_in_new_process(name, threads) for threads in THREAD_COUNTS]
        for direction in ("forward", "backward"):
            costs = [by_direction[direction] for by_direction in measured]
            memory = " ".join(f"{cost.mib:5.0f}" for cost in costs)
            times = " ".join(f"{cost.seconds * 1e3:5.0f}" for cost in costs)
            growth = costs[-1].seconds / costs[0].seconds
            print(f"{name:22} {direction:9} {memory}  | {times} ({growth:.2f})", flush=True)


if __name__ == "__main__":
    main()
