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
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = "tests"
# For each operator, the layers that go before the tests.
FIRST = {
    "conv": ("bevformer-256", "fairmot-64", "birefnet-7x7"),
    "attention": ("deformable-detr-encoder", "rt-detr-decoder"),
    "aggregate": ("56x56",),
}
BATCHES = {"conv": 8, "aggregate": 64}


def planned_rows(options: argparse.Namespace) -> list[str]:
    """Each is "operator/layer/dtype", and in a sweep "/kernel/field/factor" too."""
    from deform_compat.cli.benchmarking.layers import MODELS
    from deform_compat.cuda.tiling import LIMITS, Limits

    def layers(table: dict, dtype: str) -> list[str]:
        each = [[f"{operator}/{name}/{dtype}" for name in table[operator]] for operator in FIRST]
        return [row for rows in itertools.zip_longest(*each) for row in rows if row]

    first = layers(FIRST, "float16")
    rows = [*first, TESTS, *layers(MODELS, "float16"), *layers(MODELS, "float32")]
    if options.sweep:
        rows = first + [
            f"{row}/{kernel}/{field}/{factor}"
            for field, factor, row, kernel in itertools.product(
                ("warps", *Limits._fields[:-1]), (0.5, 2), first, LIMITS
            )
            if row.startswith("conv") == kernel.startswith("conv")
            and (kernel != "gather" or field != "outputs")
        ]
    return [row for row in dict.fromkeys(rows) if any(part in row for part in options.only)]


def save(options: argparse.Namespace, row: str, **found: object) -> None:
    with options.save.open("a") as file:
        print(json.dumps({"row": row, **found}), file=file)
    print(row, found.get("error") or found.get("milliseconds") or "passed", flush=True)


def saved(options: argparse.Namespace) -> list[dict]:
    return [json.loads(line) for line in options.save.read_text().splitlines()]


def run_tests(options: argparse.Namespace, seconds: float) -> None:
    suite = "test_gpu.py" if options.device != "cpu" else "test_routing.py::test_too_many_pixels"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"tests/cuda/{suite}"]
    if importlib.util.find_spec("xdist") and options.device != "cpu":  # most of it is compiling
        command += [f"--numprocesses={min(os.cpu_count() or 1, 12)}", "--dist=worksteal"]
    failure = run_child(command, seconds)
    save(options, TESTS, **({"error": failure} if failure else {}))


def run_child(command: list[str], seconds: float) -> str | None:
    try:
        status = subprocess.call(command, cwd=ROOT, timeout=max(seconds, 1))
    except subprocess.TimeoutExpired:
        return "ran out of time"
    return f"ended with status {status}" if status else None


def supervise(options: argparse.Namespace, rows: list[str]) -> None:
    """A kernel's fault spoils its process, so the rows after it get a new one."""
    deadline = time.monotonic() + 60 * options.minutes
    while rows and (left := deadline - time.monotonic()) > 0:
        if rows[0] == TESTS:
            run_tests(options, left / 2)
        else:
            batch = list(itertools.takewhile(TESTS.__ne__, rows))
            command = [sys.executable, __file__, *sys.argv[1:], "--worker", *batch]
            failure = run_child(command, left)
            done = {row["row"] for row in saved(options)}
            unfinished = [row for row in batch if row not in done]
            if unfinished and failure != "ended with status 3":
                save(options, unfinished[0], error=failure)
        done = {row["row"] for row in saved(options)}
        rows = [row for row in rows if row not in done]
    if rows:
        print(f"No time was left for {len(rows)} rows.")


def work(options: argparse.Namespace) -> int:
    from benchmarks.gpu_rows import measure

    for row in options.worker:
        try:
            save(options, row, **measure(row, options.device, BATCHES, options.tiny))
        except Exception as error:
            save(options, row, error=f"{type(error).__name__}: {error}"[:2000])
            return 3
    return 0


def summary(rows: list[dict]) -> list[str]:
    """Each rival's time over ours, as a geometric mean over the layers that both ran."""
    ratios = collections.defaultdict(list)
    plain = {row["row"]: row for row in rows if "milliseconds" in row}
    for name, row in plain.items():
        operator, layer, dtype, *change = name.split("/")
        for direction, times in row["milliseconds"].items():
            if change and (base := plain.get(f"{operator}/{layer}/{dtype}")):
                times = {**times, "the default tiles": base["milliseconds"][direction]["triton"]}
            for rival in times.keys() - {"triton"}:
                title = " ".join([operator, dtype, *change, direction])
                ratios[title, rival].append(times[rival] / times["triton"])
    return [
        f"{title}: {statistics.geometric_mean(found):.3g} times the speed of {rival} "
        f"({len(found)} layers)"
        for (title, rival), found in sorted(ratios.items())
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--save", type=Path, default=Path("gpu.jsonl"), help="one line of JSON for each row")
    add("--minutes", type=float, default=9, help="then it stops, and sums up")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="the rows with this in their names")
    add("--sweep", action="store_true", help="halve and double each limit of cuda/tiling.py")
    add("--device", default="cuda", help="cpu rehearses it, with TRITON_INTERPRET=1 and --tiny")
    add("--tiny", action="store_true", help="shrink every layer")
    add("--worker", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    options.save = options.save.resolve()
    if options.worker:
        return work(options)
    import torch

    from deform_compat.cuda.requirements import unmet_requirements

    # Without this question, a machine with no GPU would skip every test and so pass.
    if reasons := unmet_requirements(torch.device(options.device), torch.float16):
        sys.exit(f"The triton back end cannot run on {options.device}: {'; '.join(reasons)}")
    options.save.write_text("")
    sys.argv += ["--save", str(options.save)]
    supervise(options, planned_rows(options))
    rows = saved(options)
    print("", *{row["hardware"] for row in rows if "hardware" in row}, *summary(rows), sep="\n")
    failed = [row["row"] for row in rows if "error" in row]
    print(f"{len(rows)} rows, of which {len(failed)} failed", *failed, sep="\n  ")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
