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
from deform_compat.operators.base import AnyOperator, Call
from devtools import compilers

OPERATORS = {operator.short_name: operator for operator in FUNCTIONS.values()}
DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}


def build_both(build: str, folder: Path) -> dict[str, library.Library]:
    """A library that is in the folder already is used again, if it has the same source."""
    target = compilers.this_target()
    compile_functions = {
        "gcc": functools.partial(compilers.compile_with, ["g++"]),
        "zig": compilers.compile_with_zig,
    }
    paths = {
        name: folder / f"{name}-{build}-{builds.source_digest()}.so" for name in compile_functions
    }
    for name, compile_to in compile_functions.items():
        if not paths[name].exists():
            compile_to(target, build, paths[name])
    return {name: library.Library(path) for name, path in paths.items()}


def run_on(kernel: library.Library, task: Task) -> object:
    library._load = lambda: kernel
    return task()


def zig_over_gcc(kernels: dict[str, library.Library], call: Call, backward: bool) -> float:
    task = task_of(contenders(call, backward)["cpu"], backward)
    tasks = {name: functools.partial(run_on, kernel, task) for name, kernel in kernels.items()}
    times = time_tasks(tasks, torch.device("cpu"))
    return times["zig"].milliseconds / times["gcc"].milliseconds


def print_row(name: str, forward: float, training: float) -> None:
    print(f"{name:28} {forward:7.2f} {training:17.2f}", flush=True)


def compare(kernels: dict[str, library.Library], operator: AnyOperator, dtype: torch.dtype) -> None:
    print(f"\n{operator.name:28} forward  forward+backward")
    forwards = []
    trainings = []
    for layer, sizes in MODELS[operator.short_name].items():
        call = operator.sample(**sizes, dtype=dtype, device="cpu")
        forward = zig_over_gcc(kernels, call, backward=False)
        training = zig_over_gcc(kernels, call, backward=True)
        print_row(layer, forward, training)
        forwards.append(forward)
        trainings.append(training)
    mean = statistics.geometric_mean
    print_row("geometric mean", mean(forwards), mean(trainings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--build", choices=compilers.this_target().builds(), help="default: the best"
    )
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--operator", choices=OPERATORS)
    parser.add_argument("--folder", type=Path, help="keep the two libraries here")
    options = parser.parse_args()
    build = options.build or next(iter(library.usable_builds()))
    with tempfile.TemporaryDirectory() as folder:
        kernels = build_both(build, options.folder or Path(folder))

    print(f"{build}, {options.dtype}, {torch.get_num_threads()} threads: zig's time over GCC's")
    for name, operator in OPERATORS.items():
        if options.operator in (None, name):
            compare(kernels, operator, DTYPES[options.dtype])


if __name__ == "__main__":
    main()
