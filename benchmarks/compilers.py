"""Times the CPU kernel as zig builds it beside GCC's build, in one run. Needs g++ and ziglang."""

import argparse
import functools
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from deform_compat.cli.benchmarking.contenders import contenders, task_of
from deform_compat.cli.benchmarking.layers import MODELS
from deform_compat.cli.benchmarking.timing import Task, time_tasks
from deform_compat.core.dtypes import FLOAT_DTYPES, dtype_name
from deform_compat.cpu import builds, library
from deform_compat.dispatch.functions import FUNCTIONS
from devtools import compilers

OPERATORS = {operator.short_name: operator for operator in FUNCTIONS.values()}


def build_both(build: str, folder: Path) -> dict[str, library.Library]:
    """A library that is there already is used again, if it is of the same source."""
    target = compilers.this_target()
    ways = {
        "gcc": functools.partial(compilers.compile_with, ["g++"]),
        "zig": compilers.compile_with_zig,
    }
    paths = {name: folder / f"{name}-{build}-{builds.source_digest()}.so" for name in ways}
    for name, compile_it in ways.items():
        if not paths[name].exists():
            compile_it(target, build, paths[name])
    return {name: library.Library(path) for name, path in paths.items()}


def run_on(kernel: library.Library, task: Task) -> object:
    library._load = lambda: kernel
    return task()


def main() -> None:
    dtypes = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--build", choices=compilers.this_target().builds(), help="default: the best"
    )
    parser.add_argument("--dtype", choices=dtypes, default="float32")
    parser.add_argument("--operator", choices=OPERATORS)
    parser.add_argument("--folder", type=Path, help="keep the two libraries here")
    options = parser.parse_args()
    build = options.build or next(iter(library.usable_builds()))
    with tempfile.TemporaryDirectory() as folder:
        kernels = build_both(build, options.folder or Path(folder))

    print(f"{build}, {options.dtype}, {torch.get_num_threads()} threads: zig's time over GCC's")
    for operator in OPERATORS.values():
        if options.operator not in (None, operator.short_name):
            continue
        print(f"\n{operator.name:28} forward  forward+backward")
        rows = []
        for layer, sizes in MODELS[operator.short_name].items():
            call = operator.sample(**sizes, dtype=dtypes[options.dtype], device="cpu")
            rows.append([])
            for backward in (False, True):
                task = task_of(contenders(call, backward)["cpu"], backward)
                tasks = {name: functools.partial(run_on, k, task) for name, k in kernels.items()}
                times = time_tasks(tasks, torch.device("cpu"))
                rows[-1].append(times["zig"].milliseconds / times["gcc"].milliseconds)
            print("{:28} {:7.2f} {:17.2f}".format(layer, *rows[-1]), flush=True)
        means = map(statistics.geometric_mean, zip(*rows))
        print("{:28} {:7.2f} {:17.2f}".format("geometric mean", *means))


if __name__ == "__main__":
    main()
