"""Installs what is in dist/ outside the checkout and runs it, on Linux x86-64 and in emulators."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from devtools import compilers
from devtools.emulators import Emulator, Qemu, Wine
from tests.dormant.installs import Environment, copy_sources
from tests.support.processes import ROOT

Step = tuple[str, Callable[[], object]]

_SECONDS_PER_COMMAND = 3600
_PATH_FILE = "python._pth"
_PARITY = ("tests/cpu/test_parity.py", "tests/cpu/test_loading.py")
_ONNX_RUNTIME = "tests/export/test_library.py"
_START_UP = (
    "tests/cli",
    "tests/core",
    "tests/dormant",
    "tests/process",
    "tests/settings",
    "tests/patching/test_rescue.py",
)
_THREADS = ("tests/cpu/test_process_safety.py", "tests/cpu/test_work_splitting.py")


class Machine:
    """A Python, and a copy of the tests and examples from which the checkout cannot be imported."""

    def __init__(self, python: Sequence[object], variables: dict[str, str], work: Path) -> None:
        self.python, self.variables, self.work = python, variables, work

    def run(self, *arguments: object, **variables: str) -> str:
        unset = ("PYTHONPATH", "DEFORM_COMPAT", "DEFORM_COMPAT_TARGET", "CXX")
        inherited = {name: value for name, value in os.environ.items() if name not in unset}
        limit = [shutil.which("timeout"), "--foreground", _SECONDS_PER_COMMAND]
        lines = []
        with subprocess.Popen(
            list(map(str, [*limit, *self.python, *arguments])),
            cwd=self.work,
            env={**inherited, "PYTHONUNBUFFERED": "1", **self.variables, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # under Wine, Python cannot write to a file that it inherits
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            for line in process.stdout:
                print("   ", line, end="", flush=True)
                lines.append(line)
        if process.returncode:
            raise RuntimeError(f"exit status {process.returncode}")
        return "".join(lines)

    def install_and_train(
        self, source: object, *options: object, backend: str = "cpu", **variables: str
    ) -> None:
        afresh = ("--quiet", "--no-deps", "--force-reinstall", "--no-cache-dir")
        self.run("-m", "pip", "install", *afresh, *options, source, **variables)
        output = self.run("examples/train_digits.py", "--fast", "--device=cpu", "--epochs=1")
        if not re.search(rf"route on cpu .*: {{'{backend}': \d+}}", output):
            raise RuntimeError(f"it did not train on the {backend} back end alone")
        if float(re.findall(r"accuracy ([\d.]+)%", output)[-1]) < 70:
            raise RuntimeError("it did not learn")

    def check(self) -> None:
        self.run("-m", "deform_compat", "check")

    def pytest(self, *paths: str) -> None:
        self.run("-m", "pytest", "-q", "-rf", "-p", "no:cacheprovider", *paths)


def linux(folder: Path, work: Path) -> Iterator[Step]:
    environment = Environment(work / "venv")
    machine = Machine([environment.scripts / "python"], {}, work)
    train, no_compiler = machine.install_and_train, str(environment.scripts)
    yield "wheel", lambda: train(_wheel("linux-x86_64"))
    yield "parity", lambda: machine.pytest(*_PARITY)
    yield "onnxruntime", lambda: machine.pytest(_ONNX_RUNTIME)
    yield "pure wheel", lambda: train(_built("*-any.whl"), backend="portable")
    yield "sdist with no compiler", lambda: train(_built("*.tar.gz"), PATH=no_compiler)
    yield "git URL", lambda: train(f"git+{ROOT.as_uri()}@{_commit()}")


def windows(folder: Path, work: Path) -> Iterator[Step]:
    wine = Wine(folder)
    machine = Machine(wine.python(), wine.variables, work)
    (wine.home / _PATH_FILE).unlink(missing_ok=True)  # left by a run that was killed
    yield from _in_emulator(wine, machine, "windows-x86_64")
    yield "threads", lambda: machine.pytest(*_THREADS)
    yield "embedded Python", lambda: _train_in_embedded_python(wine, machine)
    yield "start-up", lambda: machine.pytest(*_START_UP)


def arm(folder: Path, work: Path) -> Iterator[Step]:
    qemu = Qemu(folder)
    yield from _in_emulator(qemu, Machine(qemu.python(), qemu.variables, work), "linux-aarch64")


def _in_emulator(emulator: Emulator, machine: Machine, target: str) -> Iterator[Step]:
    emulator.prepare()
    yield "wheel", lambda: machine.install_and_train(_wheel(target), "--no-index")
    yield "check", machine.check
    yield "parity", lambda: machine.pytest(*_PARITY)
    yield "onnxruntime", lambda: machine.pytest(_ONNX_RUNTIME)


def _train_in_embedded_python(wine: Wine, machine: Machine) -> None:
    """As in ComfyUI. The sdist cannot be tried: zig locks files in a way that Wine 8 lacks."""
    path_file = wine.home / _PATH_FILE
    path_file.write_text("Lib\nDLLs\n.\nimport site\n")
    try:
        machine.install_and_train(_wheel("windows-x86_64"), "--no-index")
    finally:
        path_file.unlink()


def _built(pattern: str) -> Path:
    for path in (ROOT / "dist").glob(f"deform_compat-{pattern}"):
        return path
    raise FileNotFoundError(f"dist/ has no {pattern}. Run `python dev.py wheels`.")


def _wheel(target: str) -> Path:
    return _built(f"*-{compilers.TARGETS[target].wheel_tag}.whl")


def _commit() -> str:
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()


def _run_system(
    system: Callable[..., Iterator[Step]], folder: Path, only: list[str]
) -> Iterator[str]:
    """One line for each step. It goes on after a failure, unless the wheel itself failed."""
    faults = (OSError, RuntimeError, subprocess.CalledProcessError)
    with tempfile.TemporaryDirectory() as temporary:
        work = copy_sources(Path(temporary))
        shutil.rmtree(work / "deform_compat")
        for name in ("tests", "examples"):
            shutil.copytree(ROOT / name, work / name)
        try:
            for step, run in system(folder, work):
                if step != "wheel" and not any(word in step for word in only):
                    continue
                print(f"{system.__name__}: {step}", flush=True)
                try:
                    run()
                    yield f"{system.__name__}, {step}: passed"
                except faults as error:
                    yield f"{system.__name__}, {step}: FAILED ({error})"
                    if step == "wheel":
                        return
        except faults as error:
            yield f"{system.__name__}: did not run ({error})"


def main() -> None:
    systems = {system.__name__: system for system in (linux, windows, arm)}
    parser = argparse.ArgumentParser(prog="dev.py platforms", description=__doc__)
    parser.add_argument(
        "systems", nargs="*", metavar="system", help=f"default: {' '.join(systems)}"
    )
    parser.add_argument(
        "--folder", type=Path, default=ROOT / ".venv-platforms", help="for the emulated Pythons"
    )
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="WORD", help="the wheel, and steps so named"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.systems if name not in systems]:
        parser.error(f"got {unknown[0]!r}, expected {', '.join(systems)}")
    if compilers.this_target() != compilers.TARGETS["linux-x86_64"]:
        parser.error("it needs Linux on x86-64")
    results = [
        line
        for name in options.systems or systems
        for line in _run_system(systems[name], options.folder.resolve() / name, options.only)
    ]
    print("", *results, sep="\n")
    sys.exit(not all(line.endswith("passed") for line in results))


if __name__ == "__main__":
    main()
