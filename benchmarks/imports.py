"""Measures what a setting adds to an import: python benchmarks/imports.py "import transformers".

Each sample is a new process of this Python, and the figure is its CPU time. The runs with and
without the setting take turns, and their median ratio is printed. The package must be installed.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

# The process skips its clean-up, which is no part of the import.
SAMPLE = "{}\nimport os, time; print(time.process_time(), flush=True); os._exit(0)"


def sample(statement: str, words: str, bytecode: str) -> float:
    variables = {
        **os.environ,
        "DEFORM_COMPAT": words,
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": bytecode,
    }
    command = [sys.executable, "-W", "ignore", "-c", SAMPLE.format(statement)]
    output = subprocess.check_output(command, env=variables, stderr=subprocess.DEVNULL)
    return float(output.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("statements", nargs="+")
    parser.add_argument("--settings", nargs="+", default=["extensions", "fast,extensions"])
    parser.add_argument("--samples", type=int, default=15)
    options = parser.parse_args()
    print("| Statement | Seconds without | Settings | Ratio | Quartiles |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as bytecode:
        for statement in options.statements:
            seconds: dict[str, list[float]] = {words: [] for words in ["", *options.settings]}
            for words in seconds:  # These runs write the bytecode.
                sample(statement, words, bytecode)
            for _ in range(options.samples):
                for words, times in seconds.items():
                    times.append(sample(statement, words, bytecode))
            without = seconds.pop("")
            for words, times in seconds.items():
                ratios = [ours / theirs for ours, theirs in zip(times, without)]
                low, median, high = statistics.quantiles(ratios)
                print(
                    f"| `{statement}` | {statistics.median(without):.2f} | {words} | {median:.3f} "
                    f"| {low:.3f} to {high:.3f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
