"""What the default route adds to a tiny call, in microseconds.

Each contender has a process of its own, since a patch leaves its kernels registered.
"""

import argparse
import multiprocessing
import random
import statistics
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

CALLS, ROUNDS = 100, 101
_functions: dict[bool, Any] = {}


def start(checkout: "str | None") -> None:
    import torchvision

    _functions[True] = torchvision.ops.deform_conv2d
    if checkout:
        sys.path.insert(0, checkout)
        import deform_compat

        deform_compat.patch()
    _functions[False] = torchvision.ops.deform_conv2d


def microseconds(training: bool, early: bool) -> float:
    import torch

    input, offset, mask = (torch.randn(1, channels, 3, 3) for channels in (2, 18, 9))
    weight, function = torch.randn(2, 2, 3, 3, requires_grad=training), _functions[early]
    timer = timeit.Timer(lambda: function(input, offset, weight, padding=1, mask=mask))
    timer.timeit(20)
    return timer.timeit(CALLS) / CALLS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", help="others to time beside this one")
    checkouts = [str(Path(__file__).resolve().parents[1]), *parser.parse_args().checkouts]
    context = multiprocessing.get_context("spawn")
    workers = [ProcessPoolExecutor(1, context, start, (path,)) for path in (None, *checkouts)]
    order = random.Random(0)
    for early in (False, True):
        for training in (False, True):
            times = {worker: [] for worker in workers}
            for _ in range(ROUNDS):
                # A worker's time depends on which one ran before it, so the order varies.
                for worker in order.sample(workers, len(workers)):
                    times[worker].append(worker.submit(microseconds, training, early).result())
            stock, *patched = map(statistics.median, times.values())
            name = "a name imported before patch()" if early else "torchvision.ops.deform_conv2d"
            added = ", ".join(f"{time - stock:.0f}" for time in patched)
            print(f"{name}, {'with' if training else 'no'} grad: stock {stock:.0f}, added {added}")
    for worker in workers:
        worker.shutdown()


if __name__ == "__main__":
    main()
