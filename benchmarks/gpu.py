"""Times the triton back end on this GPU beside its rivals, and runs its tests.

Run it from a clone: python benchmarks/gpu.py. Each row is saved as it ends, the most telling come
first, and a failure or a crash costs only its own row. deformops is timed if it imports.
The exit status is 0 if no row failed.
"""

from __future__ import annotations

import argparse
import collections
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TESTS = "tests"  # The name of the row that runs the tests.
# For each operator, the layers that go before the tests.
FIRST = {
    "conv": ("bevformer-256", "fairmot-64", "birefnet-7x7"),
    "attention": ("deformable-detr-encoder", "rt-detr-decoder"),
    "aggregate": ("56x56",),
}
# For each operator, its keys in the LIMITS of cuda/tiling.py.
KERNELS = {
    "conv": ("conv_forward", "conv_backward", "conv_weight_gradient"),
    "attention": ("gather",),
    "aggregate": ("gather",),
}
SWEPT_FIELDS = ("warps", "pixels", "channels", "run_channels", "outputs")
SWEPT_FACTORS = (0.5, 2)
# A worker ends with this status when a row has failed, and it has saved the error itself.
ERROR_SAVED = 3

Record = dict[str, Any]  # One line of the saved JSON.


class Change(NamedTuple):
    """A sweep multiplies one field of one kernel's limits by a factor."""

    kernel: str
    field: str
    factor: float


class Row(NamedTuple):
    """One measurement. Its name is its fields, joined by slashes."""

    operator: str
    layer: str
    dtype: str
    change: Change | None = None

    @classmethod
    def named(cls, name: str) -> Row:
        operator, layer, dtype, *change = name.split("/")
        if not change:
            return cls(operator, layer, dtype)
        kernel, field, factor = change
        return cls(operator, layer, dtype, Change(kernel, field, float(factor)))

    def name(self) -> str:
        return "/".join([self.operator, self.layer, self.dtype, *self.change_words()])

    def change_words(self) -> list[str]:
        if self.change is None:
            return []
        return [self.change.kernel, self.change.field, f"{self.change.factor:g}"]


def planned_rows(sweep: bool, only: Sequence[str]) -> list[str]:
    """The names of the rows that contain any text of ``only``, the most telling first."""
    from deform_compat.cli.benchmarking.layers import MODELS

    first = operators_in_turn(FIRST, "float16")
    names = [row.name() for row in first]
    if sweep:
        names += [row.name() for row in swept(first)]
    else:
        rest = operators_in_turn(MODELS, "float16") + operators_in_turn(MODELS, "float32")
        names += [TESTS, *[row.name() for row in rest]]
    without_repeats = dict.fromkeys(names)
    return [name for name in without_repeats if any(text in name for text in only)]


def operators_in_turn(layers: Mapping[str, Collection[str]], dtype: str) -> list[Row]:
    """Each operator's first layer, then each one's second, and so on."""
    by_operator = [
        [Row(operator, layer, dtype) for layer in layers[operator]] for operator in FIRST
    ]
    turns = itertools.zip_longest(*by_operator)
    return [row for turn in turns for row in turn if row is not None]


def swept(rows: Sequence[Row]) -> list[Row]:
    changed = []
    for field, factor, row in itertools.product(SWEPT_FIELDS, SWEPT_FACTORS, rows):
        for kernel in KERNELS[row.operator]:
            if kernel == "gather" and field == "outputs":
                continue  # Those kernels have no tiles of outputs.
            changed.append(row._replace(change=Change(kernel, field, factor)))
    return changed


def save(path: Path, name: str, **found: object) -> None:
    with path.open("a") as file:
        print(json.dumps({"row": name, **found}), file=file)
    outcome = found.get("error", found.get("milliseconds", "passed"))
    print(name, outcome, flush=True)


def saved(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def unsaved(path: Path, names: Sequence[str]) -> list[str]:
    done = {record["row"] for record in saved(path)}
    return [name for name in names if name not in done]


def run_child(command: list[str], seconds: float) -> int | None:
    """The exit status, or None if the child ran out of time."""
    try:
        return subprocess.call(command, cwd=ROOT, timeout=max(seconds, 1))
    except subprocess.TimeoutExpired:
        return None


def describe_end(status: int | None) -> str:
    return "ran out of time" if status is None else f"ended with status {status}"


def run_tests(options: argparse.Namespace, seconds: float) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    if options.device == "cpu":  # A rehearsal runs one quick test.
        command.append("tests/cuda/test_routing.py::test_too_many_pixels")
    else:
        command += ["tests/cuda/test_gpu.py", "tests/cuda/test_gpu_programs.py"]
        if importlib.util.find_spec("xdist"):  # Most of the time goes to compiling, on the CPU.
            command += [f"--numprocesses={min(os.cpu_count() or 1, 12)}", "--dist=worksteal"]
    status = run_child(command, seconds)
    if status == 0:
        save(options.save, TESTS)
    else:
        save(options.save, TESTS, error=describe_end(status))


def run_worker(options: argparse.Namespace, names: list[str], seconds: float) -> None:
    """Measures the rows in another process, up to the first that fails."""
    # The worker starts in another folder, so it gets the full path of the file.
    command = [sys.executable, __file__, *sys.argv[1:], "--save", str(options.save)]
    status = run_child([*command, "--worker", *names], seconds)
    unfinished = unsaved(options.save, names)
    if unfinished and status != ERROR_SAVED:
        save(options.save, unfinished[0], error=describe_end(status))


def supervise(options: argparse.Namespace, names: list[str]) -> None:
    """A kernel's fault spoils its process, so the rows after it get a new one."""
    deadline = time.monotonic() + 60 * options.minutes
    while names:
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            print(f"No time was left for {len(names)} rows.")
            return
        if names[0] == TESTS:
            run_tests(options, seconds_left / 2)
        else:
            before_tests = list(itertools.takewhile(lambda name: name != TESTS, names))
            run_worker(options, before_tests, seconds_left)
        names = unsaved(options.save, names)


def work(options: argparse.Namespace) -> int:
    """What a worker's process does."""
    from benchmarks.gpu_rows import measure

    for name in options.worker:
        try:
            found = measure(Row.named(name), options.device, options.tiny, options.own_batch)
            save(options.save, name, **found)
        except Exception as error:
            save(options.save, name, error=f"{type(error).__name__}: {error}"[:2000])
            return ERROR_SAVED
    return 0


def summary(records: list[Record]) -> list[str]:
    """Each rival's time over ours, as a geometric mean over the layers that both ran."""
    measured = {
        Row.named(record["row"]): record["milliseconds"]
        for record in records
        if "milliseconds" in record
    }
    ratios = collections.defaultdict(list)
    for row, by_direction in measured.items():
        unchanged = measured.get(row._replace(change=None))
        for direction, times in by_direction.items():
            rivals = {name: taken for name, taken in times.items() if name != "triton"}
            if row.change is not None and unchanged is not None:
                rivals["the default tiles"] = unchanged[direction]["triton"]
            title = " ".join([row.operator, row.dtype, *row.change_words(), direction])
            for rival, taken in rivals.items():
                ratios[title, rival].append(taken / times["triton"])
    return [
        f"{title}: {statistics.geometric_mean(found):.3g} times the speed of {rival} "
        f"({len(found)} layers)"
        for (title, rival), found in sorted(ratios.items())
    ]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--save", type=Path, default=Path("gpu.jsonl"), help="one line of JSON for each row")
    add("--minutes", type=float, default=9, help="then it stops, and sums up")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="the rows with this in their names")
    add("--sweep", action="store_true", help="halve and double each limit of cuda/tiling.py")
    add("--own-batch", action="store_true", help="each model's small batch, not 8 or 64 images")
    add("--device", default="cuda", help="cpu rehearses it, with TRITON_INTERPRET=1 and --tiny")
    add("--tiny", action="store_true", help="shrink every layer")
    add("--worker", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.save = options.save.resolve()
    return options


def exit_unless_triton_runs(device: str) -> None:
    """Without this, a machine with no GPU would skip every test and so pass."""
    import torch

    from deform_compat.cuda.requirements import unmet_requirements

    if reasons := unmet_requirements(torch.device(device), torch.float16):
        sys.exit(f"The triton back end cannot run on {device}: {'; '.join(reasons)}")


def main() -> int:
    options = parse_options()
    sys.path.insert(0, str(ROOT))
    if options.worker:
        return work(options)
    exit_unless_triton_runs(options.device)
    options.save.write_text("")
    supervise(options, planned_rows(options.sweep, options.only))

    records = saved(options.save)
    hardware = {record["hardware"] for record in records if "hardware" in record}
    print("", *hardware, *summary(records), sep="\n")
    failed = [record["row"] for record in records if "error" in record]
    print(f"{len(records)} rows, of which {len(failed)} failed", *failed, sep="\n  ")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
