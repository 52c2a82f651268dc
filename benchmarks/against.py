"""Times bench's layers on this checkout and on an older one, beside the baseline, in one run.

Each checkout has a process of its own and is called through its public functions. The older one
needs its kernel built in place: python setup.py build_ext --inplace.
"""

import argparse
import functools
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROUNDS, MOST_ROUNDS, SECONDS_PER_TURN, PAUSE = 5, 30, 0.08, 0.03
NOTABLY_SLOWER = 1.1


class Row(NamedTuple):
    operator: str = "conv"
    training: bool = False
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    tiny: bool = False
    backend: str = "cpu"


ROWS = {
    "forward": Row(),
    "training": Row(training=True),
    "channels_last": Row(channels_last=True),
    "bfloat16-forward": Row(dtype=torch.bfloat16),
    "bfloat16-training": Row(dtype=torch.bfloat16, training=True),
    "tiny": Row(tiny=True),
    "volume-forward": Row("conv3d"),
    "volume-training": Row("conv3d", training=True),
    "attention": Row("attention"),
    "aggregate": Row("aggregate"),
    "portable-forward": Row(backend="portable"),
    "portable-training": Row(backend="portable", training=True),
    "portable-aggregate": Row("aggregate", backend="portable", training=True),
}
_task: list[Any] = []


def best_seconds(task: Any = None) -> float:
    task, times = task or _task[0], []
    time.sleep(PAUSE)  # lets the last process's threads stop spinning
    end = time.perf_counter() + SECONDS_PER_TURN
    while (start := time.perf_counter()) < end:
        task()
        times.append(time.perf_counter() - start)
    return min(times)


def prepare(checkout: str, function_name: str, row: Row, file: str) -> None:
    sys.path.insert(0, checkout)
    import deform_compat

    assert deform_compat.__file__.startswith(checkout)
    deform_compat.patch(fast=True, backend=None if row.backend == "cpu" else row.backend)
    named = torch.load(file)
    forward = functools.partial(getattr(deform_compat, function_name), **named)
    floats = [t for t in named.values() if torch.is_tensor(t) and t.is_floating_point()]
    leaves = [tensor.requires_grad_(row.training) for tensor in floats]
    grad = torch.ones_like(forward())
    _task[:] = [(lambda: torch.autograd.grad(forward(), leaves, grad)) if row.training else forward]
    _task[0]()
    assert set(deform_compat.stats()) == {row.backend}


def time_row(title: str, row: Row, workers: dict[str, ProcessPoolExecutor], file: str) -> None:
    from deform_compat.cli.benchmarking import baselines, contenders, layers
    from deform_compat.dispatch.functions import FUNCTIONS
    from deform_compat.operators.calls import by_name, converted

    operator = next(one for one in FUNCTIONS.values() if one.short_name == row.operator)
    chosen = {"2x3x3": layers.conv(1, 2, 2, 3, 3)} if row.tiny else layers.MODELS[row.operator]
    label, make_baseline = baselines.BASELINES[row.operator]
    # Without the processor's instructions for it, conv2d takes minutes in bfloat16.
    has_baseline = row.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    print(f"\n{title}: milliseconds of {label}, old and new, and new over old")
    results = []
    for name, options in chosen.items():
        call = operator.sample(**options, dtype=row.dtype)
        call = converted(call, contenders.channels_last) if row.channels_last else call
        named = operator.options_of(call)._asdict()
        public = {k: v for k, v in named.items() if k not in ("zero_edge", "fast", "skips_nan")}
        torch.save(by_name(call) | public, file)
        for checkout, worker in workers.items():
            worker.submit(prepare, checkout, operator.name, row, file).result()
        baseline = contenders.task_of(make_baseline(call), row.training) if has_baseline else None
        base = old = new = float("inf")
        for round in range(MOST_ROUNDS):  # the later ones only for a layer that seems slower
            if round >= ROUNDS and new <= NOTABLY_SLOWER * old:
                break
            if baseline and (round < 2 or base < 1):
                base = min(base, best_seconds(baseline))
            times = [worker.submit(best_seconds).result() for worker in workers.values()]
            old, new = map(min, zip((old, new), times))
        results.append((old / base, new / base, new / old))
        print(f"{name:26} {base * 1e3:9.3f} {old * 1e3:9.3f} {new * 1e3:9.3f} {new / old:5.2f}")
    *of_baseline, change = zip(*results)
    print(
        f"{title}: new over old {statistics.geometric_mean(change):.2f}, at most {max(change):.2f}"
    )
    if has_baseline:
        old, new = map(statistics.geometric_mean, of_baseline)
        speeds = f"speed over its: old {1 / old:.1f}, new {1 / new:.1f}"
        print(f"{title}: time over {label}'s: old {old:.2f}, new {new:.2f}; {speeds}", flush=True)


def main() -> None:
    from deform_compat.cli.benchmarking.report import environment

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    print(environment(torch.device("cpu"), torch.float32))
    checkouts = options.checkout.resolve(), Path(__file__).resolve().parents[1]
    workers = {str(path): ProcessPoolExecutor(1, context) for path in checkouts}
    with tempfile.TemporaryDirectory() as folder:
        for title in options.rows:
            time_row(title, ROWS[title], workers, f"{folder}/arguments.pt")
    for worker in workers.values():
        worker.shutdown()


if __name__ == "__main__":
    main()
