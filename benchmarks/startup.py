"""Measures what deform_compat.pth adds to the start of Python: python benchmarks/startup.py.

Each sample is a new process that times ``site.addsitedir`` on a folder with the package and its
.pth file. The same folder with no .pth file is the baseline. Needs neither torch nor an install.
The figure is CPU time, which other work on the machine disturbs less.
"""

from __future__ import annotations

import argparse
import compileall
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MARKER = "version = 1\nsettings = 1\n"
CASES = {  # name: (the variable, the marker)
    "off": ("", None),
    "DEFORM_COMPAT=0": ("0", None),
    "DEFORM_COMPAT=1": ("1", None),
    "DEFORM_COMPAT=fast,verify,extensions": ("fast,verify,extensions", None),
    "DEFORM_COMPAT=backend=portable": ("backend=portable", None),
    "DEFORM_COMPAT=report": ("report", None),
    "enable": ("", MARKER),
}
# In a virtual environment Python reads each .pth file twice, so this does too.
SAMPLE = """
import site, sys, time
start = time.process_time()
site.addsitedir(sys.argv[1]); site.addsitedir(sys.argv[1])
elapsed = time.process_time() - start
import deform_compat
print(elapsed, deform_compat.is_patched(), "torch" in sys.modules)
"""


def make_folder(folder: Path, root: Path, with_pth: bool, marker: str | None) -> Path:
    shutil.copytree(root / "deform_compat", folder / "deform_compat")
    compileall.compile_dir(folder, quiet=1)  # as pip does
    (folder / "other.pth").write_text("# An earlier .pth file pays for loading the codecs.\n")
    if with_pth:
        shutil.copy(root / "deform_compat.pth", folder)
    if marker:
        (folder / "deform_compat.enabled").write_text(marker)
    return folder


def sample(folder: Path, variable: str) -> tuple[float, str, str]:
    """Milliseconds, whether the patch was armed, and whether torch was imported."""
    command = [sys.executable, "-I", "-S", "-c", SAMPLE, str(folder)]
    output = subprocess.check_output(command, env={**os.environ, "DEFORM_COMPAT": variable})
    seconds, armed, torch = output.decode().split()
    return 1000 * float(seconds), armed, torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("checkouts", nargs="*", type=Path, help="others to time beside this one")
    options = parser.parse_args()
    samples, roots = options.samples, [ROOT, *options.checkouts]
    print(f"Python {platform.python_version()}, {platform.machine()}, {samples} processes a row\n")
    print("| Case | Added ms, median | Quartiles | Armed | Imports torch |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        baseline = make_folder(Path(scratch, "baseline"), ROOT, with_pth=False, marker=None)
        for number, (name, (variable, marker)) in enumerate(CASES.items()):
            folders = [
                make_folder(Path(scratch, f"{number}-{place}"), root, with_pth=True, marker=marker)
                for place, root in enumerate(roots)
            ]
            rounds = [
                [sample(folder, variable)[0] - sample(baseline, "")[0] for folder in folders]
                for _ in range(samples)
            ]
            for root, folder, added in zip(roots, folders, zip(*rounds)):
                low, median, high = statistics.quantiles(added)
                _, armed, torch = sample(folder, variable)
                title = name if root == ROOT else f"{name}, in {root}"
                print(f"| {title} | {median:.2f} | {low:.2f} to {high:.2f} | {armed} | {torch} |")


if __name__ == "__main__":
    main()
