"""Compiles the kernels with each release of Triton, and runs them in its interpreter.

Each release is installed by itself, beside the project's torch.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".venv-tritons"
NEWEST = "newest"
RELEASES = ("3.5", "3.6", "3.7", "3.8", NEWEST)
QUICK = ["-m", "tests.cuda.offline", "--gpus", "sm_90", "--dtypes", "float16", "--layers"]
QUICK += ["64", "aggregate", "attention"]
FULL = ["-m", "pytest", "-q", "-m", "", "tests/cuda/test_compile.py"]
FULL += ["tests/cuda/test_interpreter.py"]


def passes(release: str, quick: bool) -> bool:
    folder = FOLDER / release
    is_installed = metadata.version("triton").startswith(f"{release}.")
    if not (is_installed or folder.exists()):
        wanted = "triton" if release == NEWEST else f"triton=={release}.*"
        options = ["--quiet", "--no-deps", "--no-compile", "--target", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, wanted], check=True)
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    command = [sys.executable, *(QUICK if quick else FULL)]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    print(f"{release}: {result.stdout}{result.stderr if result.returncode else ''}", flush=True)
    return not result.returncode


def main() -> int:
    parser = argparse.ArgumentParser(prog="dev.py tritons", description=__doc__)
    parser.add_argument("releases", nargs="*", default=RELEASES)
    parser.add_argument("--quick", action="store_true", help="only compile one kernel of each kind")
    options = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("Triton's releases are for Linux.")
    with ThreadPoolExecutor(2) as pool:
        passed = list(pool.map(lambda release: passes(release, options.quick), options.releases))
    for release, has_passed in zip(options.releases, passed):
        print(f"Triton {release}: {'passed' if has_passed else 'FAILED'}")
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
