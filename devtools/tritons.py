"""Compiles the kernels with each release of Triton, and runs them in its interpreter.

Each release is installed by itself, beside the project's torch.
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

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".venv-tritons"
NEWEST = "newest"
RELEASES = (NEWEST, "3.8", "3.7", "3.6", "3.5")
TESTS = [f"tests/cuda/test_{name}.py" for name in ("launch", "compile", "interpreter")]


def install(release: str) -> Path:
    folder = FOLDER / release
    is_installed = metadata.version("triton").startswith(f"{release}.")
    if release == NEWEST:
        shutil.rmtree(folder, ignore_errors=True)  # there may be a newer one by now
    if not (is_installed or folder.exists()):
        wanted = "triton" if release == NEWEST else f"triton=={release}.*"
        options = ["--quiet", "--no-deps", "--no-compile", "--target", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, wanted], check=True)
    return folder


def passes(release: str, quick: bool) -> bool:
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(install(release)), str(ROOT)])}
    quick_markers = "each_triton or newest_triton" if release == NEWEST else "each_triton"
    options = ["-q", "-p", "no:cacheprovider", "-m", quick_markers if quick else ""]
    command = [sys.executable, "-m", "pytest", *options, *TESTS]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    print(f"{release}: {result.stdout}{result.stderr if result.returncode else ''}", flush=True)
    return not result.returncode


def main() -> int:
    parser = argparse.ArgumentParser(prog="dev.py tritons", description=__doc__)
    parser.add_argument("releases", nargs="*", default=RELEASES)
    parser.add_argument("--quick", action="store_true", help="only the few tests that CI runs")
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
