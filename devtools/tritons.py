"""Compiles the kernels with each release of Triton, and runs them on each emulated GPU.

Each release is installed by itself, beside the project's torch. A release and a GPU take about four
minutes of one core at first, which is mostly compiling.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".venv-tritons"
NEWEST = "newest"
RELEASES = (NEWEST, "3.8", "3.7", "3.6", "3.5")
GPUS = ("sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
QUICK_GPU = "sm_90"
EMULATED_TESTS = "tests/cuda/on_emulator"
OTHER_TESTS = [f"tests/cuda/test_{name}.py" for name in ("launch", "compile", "interpreter")]
QUICK_TESTS = ["tests/cuda/test_launch.py", f"{EMULATED_TESTS}/test_parity.py"]


class Run(NamedTuple):
    """One run of pytest."""

    release: str
    title: str
    tests: list[str]
    markers: str = ""
    gpu: str | None = None


def install(release: str) -> None:
    folder = FOLDER / release
    is_installed = metadata.version("triton").startswith(f"{release}.")
    if release == NEWEST:
        shutil.rmtree(folder, ignore_errors=True)  # there may be a newer one by now
    if not (is_installed or folder.exists()):
        wanted = "triton" if release == NEWEST else f"triton=={release}.*"
        options = ["--quiet", "--no-deps", "--no-compile", "--target", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, wanted], check=True)


def runs_of(release: str, gpus: list[str], quick: bool) -> list[Run]:
    if quick:
        return [Run(release, "the quick tests", QUICK_TESTS, markers="each_triton", gpu=QUICK_GPU)]
    emulated = [Run(release, gpu, [EMULATED_TESTS], gpu=gpu) for gpu in gpus]
    return [Run(release, "the tests that emulate nothing", OTHER_TESTS), *emulated]


def run_pytest(run: Run) -> subprocess.CompletedProcess[str]:
    variables = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(FOLDER / run.release), str(ROOT)]),
        "OMP_NUM_THREADS": "1",  # Each core has a run of its own.
    }
    if run.gpu is not None:
        variables["EMULATED_GPU"] = run.gpu
    if not run.markers:
        # Whole runs compile gigabytes, which should not fill the user's own cache.
        variables["TRITON_CACHE_DIR"] = str(FOLDER / "cache")
    options = ["-q", "-p", "no:cacheprovider", "-m", run.markers]
    command = [sys.executable, "-m", "pytest", *options, *run.tests]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    errors = result.stderr if result.returncode else ""
    print(f"{run.release}, {run.title}:\n{result.stdout}{errors}", flush=True)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="dev.py tritons", description=__doc__)
    parser.add_argument("releases", nargs="*", default=RELEASES)
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--gpus", nargs="+", default=GPUS, help=f"default: {' '.join(GPUS)}")
    extent.add_argument("--quick", action="store_true", help="only the few tests that CI runs")
    options = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("Triton's releases are for Linux.")
    runs = [run for one in options.releases for run in runs_of(one, options.gpus, options.quick)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(install, options.releases))
        results = list(pool.map(run_pytest, runs))
    for run, result in zip(runs, results):
        # pytest's own last line shows it if the tests only skipped.
        counts = result.stdout.strip().rpartition("\n")[-1]
        verdict = f"FAILED, {counts}" if result.returncode else counts
        print(f"Triton {run.release}, {run.title}: {verdict}")
    return any(result.returncode for result in results)


if __name__ == "__main__":
    sys.exit(main())
