"""Tests the triton back end on this GPU, then times it against torchvision and its targets.

Run it from a clone: python benchmarks/gpu.py. Unknown options go to `deform-compat bench`.
The exit status is 0 if the tests pass and float16 meets every target.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
Report = dict[str, Any]


class Target(NamedTuple):
    """Stock's figure over triton's, as a geometric mean over the layers, must reach ``factor``."""

    label: str
    direction: str
    field: str
    factor: float


TARGETS = (
    Target("forward, times faster", "forward", "milliseconds", 2.0),
    Target("forward+backward, times faster", "forward+backward", "milliseconds", 1.5),
    Target("forward, times less scratch", "forward", "scratch_bytes", 4.0),
    Target("forward+backward, times less scratch", "forward+backward", "scratch_bytes", 4.0),
)


def advantage(report: Report, target: Target, rival: str = "stock") -> float | None:
    """None unless both have the figure for every layer."""
    figures = {
        (row["layer"], row["contender"]): row[target.field]
        for row in report["rows"]
        if row["pass"] == target.direction
    }
    ratios = []
    for layer in report["layers"]:
        theirs, ours = figures.get((layer["name"], rival)), figures.get((layer["name"], "triton"))
        if not theirs or not ours:
            return None
        ratios.append(theirs / ours)
    return statistics.geometric_mean(ratios)


def print_verdicts(dtype: str, report: Report) -> bool:
    """Returns whether every target is met."""
    verdicts = []
    for target in TARGETS:
        found = advantage(report, target)
        verdicts.append(found is not None and found >= target.factor)
        outcome = "not measured" if found is None else f"{found:.3g}"
        verdict = "met" if verdicts[-1] else "NOT MET"
        print(f"{dtype} {target.label}: {outcome} (target {target.factor:g}, {verdict})")
    return all(verdicts)


def tests_pass() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "tests/cuda/test_gpu.py"]
    if importlib.util.find_spec("xdist"):  # most of the time goes into compiling
        command += [f"--numprocesses={min(os.cpu_count() or 1, 8)}", "--dist=worksteal"]
    return subprocess.call(command, cwd=ROOT) == 0


def bench(*options: str) -> Report:
    command = [sys.executable, "-m", "deform_compat", "bench", "--json", *options]
    finished = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if finished.returncode:
        sys.exit(finished.returncode)
    report: Report = json.loads(finished.stdout)
    return report


def triton_reasons(device: str) -> list[str]:
    """Without this question, a machine with no GPU would skip every test and so pass."""
    sys.path.insert(0, str(ROOT))
    import torch

    from deform_compat.cuda.requirements import unmet_requirements

    return unmet_requirements(torch.device(device), torch.float16)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=("tests", "benchmark"))
    parser.add_argument(
        "--device", default="cuda", help="cpu rehearses it, with TRITON_INTERPRET=1"
    )
    parser.add_argument("--save", type=Path, help="a JSON file for every row")
    options, rest = parser.parse_known_args()
    if reasons := triton_reasons(options.device):
        sys.exit(f"The triton back end cannot run on {options.device}: {'; '.join(reasons)}")
    if options.only != "benchmark" and not tests_pass():
        return 1
    if options.only == "tests":
        return 0
    runs = {
        "float16": "--dtype float16 --batch 8",
        "float32": "--dtype float32 --batch 8",
        "aggregate": "--dtype float16 --batch 64 --operator aggregate",
        "attention": "--dtype float16 --operator attention",
    }
    reports = {
        name: bench("--device", options.device, *run.split(), *rest) for name, run in runs.items()
    }
    if options.save:
        options.save.write_text(json.dumps(reports, indent=1))
    met = print_verdicts("float16", reports["float16"])
    print_verdicts("float32", reports["float32"])
    for target in TARGETS:
        if found := advantage(reports["attention"], target, "grid_sample"):
            print(f"attention {target.label} than grid_sample: {found:.3g}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
