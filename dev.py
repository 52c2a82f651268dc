"""Sets up a virtual environment and runs a task in it.

python dev.py example | test | lint [arguments]    in .venv
python dev.py slow [arguments]                     the slow repeats that test leaves out
python dev.py docs [serve]                         builds the manual into site/, or serves it
python dev.py pictures                             draws the manual's pictures again
python dev.py models [arguments]                   the recipes for real models
python dev.py exports [arguments]                  the tests of other runtimes, in .venv-exports
python dev.py versions [pair ...] [-- arguments]   the tests, on other releases of torch
python dev.py tritons [release ...] [--quick]      the GPU kernels, on each Triton and emulated GPU
python dev.py devices [device ...]                 lazy, XLA, torchax and Vulkan, on this CPU
python dev.py wheels [target ...]                  the sdist and the wheels, into dist/
python dev.py platforms [system ...]               installs and runs those: Linux, Wine, QEMU
"""

from __future__ import annotations

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

from devtools import compilers

ROOT = Path(__file__).resolve().parent
# Tests need these packages' own code, but not their heavy or GPU-only dependencies.
WITHOUT_DEPENDENCIES = ROOT / "tests" / "requirements-no-deps.txt"
EXPORT_TOOLS = ROOT / "tests" / "requirements-exports.txt"
WHEEL_TOOLS = ROOT / "devtools" / "requirements.txt"
DOCS_TOOLS = ROOT / "docs" / "requirements.txt"
PACKAGED = (".py", ".h", ".cpp", ".toml", ".pth")
NEWEST = "newest"
PAIRS = ("2.1.2/0.16.2", "2.6.0/0.21.0", "2.7.1/0.22.1", "2.9.1/0.24.1", "2.11.0/0.26.0")
PAIRS += ("2.13.0/0.28.0", NEWEST)
PRINT_VERSIONS = (
    "from importlib.metadata import version as v; "
    "print(f\"torch {v('torch')}, torchvision {v('torchvision')}\", end='')"
)


class Environment:
    def __init__(self, folder: Path = ROOT / ".venv") -> None:
        self.folder = folder
        self.interpreter = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    def python(self, *arguments: object) -> None:
        # pip compiles nothing, so the first process that imports a module does it for the rest.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        subprocess.check_call([str(self.interpreter), *map(str, arguments)], cwd=ROOT)

    def pip_install(self, *arguments: object) -> None:
        if not self.interpreter.exists():
            venv.create(self.folder, with_pip=True)
        self.python("-m", "pip", "install", "--quiet", "--no-compile", *arguments)

    def install(self, extra: str, *pins: str, requirements: Path | None = None) -> None:
        """Installs again only when a requirement, the .pth file, the C++ or the clone changes."""
        sources = [ROOT / name for name in ("pyproject.toml", "setup.py", "deform_compat.pth")]
        sources += [ROOT / "devtools/compilers.py"]
        sources += [WITHOUT_DEPENDENCIES, *sorted(ROOT.glob("deform_compat/cpu/kernel/*"))]
        for pattern in ("*.h", "*.cpp"):
            sources += sorted(ROOT.glob(f"deform_compat/cpu/onnxruntime/{pattern}"))
        if requirements:
            sources.append(requirements)
            pins += ("-r", str(requirements))
        contents = b"".join(path.read_bytes() for path in sources if path.is_file())
        digest = hashlib.sha256(os.fsencode(ROOT) + contents).hexdigest()
        stamp = self.folder / f"installed-{extra}"
        if stamp.exists() and stamp.read_text() == digest:
            return
        print(f"Installing into {self.folder}. The first time takes a few minutes.", flush=True)
        self.pip_install("--editable", f".[{extra}]", *pins)
        if extra == "test":
            self.pip_install("--no-deps", "-r", WITHOUT_DEPENDENCIES)
        stamp.write_text(digest)

    def pytest(self, arguments: list[str]) -> None:
        # Two workers share the cores, so neither's idle threads should spin.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        self.python("-m", "pytest", "--numprocesses=2", "--dist=loadfile", *arguments)


def example(arguments: list[str]) -> None:
    environment = Environment()
    environment.install("example")
    environment.python("examples/train_digits.py", *arguments)


def test(arguments: list[str]) -> None:
    environment = Environment()
    environment.install("test")
    environment.pytest(arguments)


def slow(arguments: list[str]) -> None:
    test(["-m", "slow and not exports", *arguments])


def models(arguments: list[str]) -> None:
    environment = Environment()
    environment.install("test")
    environment.python("-m", "recipes", *arguments)


def exports(arguments: list[str]) -> None:
    environment = Environment(ROOT / ".venv-exports")
    environment.install("test", requirements=EXPORT_TOOLS)
    if sys.version_info < (3, 13):  # The oldest ONNX Runtime that we take has no later wheel.
        Environment(ROOT / ".venv-onnxruntime").pip_install("onnxruntime==1.17.0", "numpy<2")
    environment.pytest(["--dist=worksteal", "-m", "exports", *arguments])


def lint(arguments: list[str]) -> None:
    environment = Environment()
    environment.install("test")  # what mypy finds depends on the packages that it can see
    environment.pip_install("ruff", "mypy")
    environment.python("-m", "ruff", "check", *arguments)
    environment.python("-m", "ruff", "format", "--check")
    environment.python("-m", "mypy")


def docs(arguments: list[str]) -> None:
    environment = Environment(ROOT / ".venv-docs")  # the API is read from the source, without torch
    environment.pip_install("-r", DOCS_TOOLS)
    environment.python("-m", "mkdocs", *(arguments or ["build"]))


def pictures(arguments: list[str]) -> None:
    environment = Environment()
    environment.install("example")
    environment.python("-m", "devtools.pictures", *arguments)


def wheels(arguments: list[str]) -> None:
    environment = Environment(ROOT / ".venv-wheels")  # building needs no torch
    environment.pip_install(compilers.ZIG, "-r", WHEEL_TOOLS)
    environment.python("-m", "devtools.wheels", *arguments)


def platforms(arguments: list[str]) -> None:
    sources = [*ROOT.glob("*.*"), *ROOT.glob("deform_compat/**/*.*"), *ROOT.glob("devtools/*")]
    changed = max(path.stat().st_mtime for path in sources if path.suffix in PACKAGED)
    if not any(sdist.stat().st_mtime > changed for sdist in ROOT.glob("dist/*.tar.gz")):
        wheels([])
    environment = Environment()
    environment.install("test")
    environment.python("-m", "devtools.platforms", *arguments)


def devices(arguments: list[str]) -> None:
    environment = Environment()
    environment.install("test")
    environment.python("-m", "devtools.devices", *arguments)


def tritons(arguments: list[str]) -> None:
    environment = Environment()
    environment.install("test")
    environment.python("-m", "devtools.tritons", *arguments)


def versions(arguments: list[str]) -> None:
    """Runs the tests in one environment for each pair. Arguments after -- go to pytest."""
    parser = argparse.ArgumentParser(prog="dev.py versions", description=versions.__doc__)
    parser.add_argument(
        "pairs",
        nargs="*",
        type=checked_pair,
        default=PAIRS,
        metavar="pair",
        help=f"TORCH/TORCHVISION or {NEWEST} (default: {' '.join(PAIRS)})",
    )
    parser.add_argument(
        "--folder", type=Path, default=ROOT / ".venv-versions", help="for the environments"
    )
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:split])
    results = [run_pair(pair, options.folder, arguments[split + 1 :]) for pair in options.pairs]
    print("", *results, sep="\n")
    if not all(result.endswith("passed") for result in results):
        sys.exit(1)


def checked_pair(pair: str) -> str:
    if pair != NEWEST and [part[:1].isdigit() for part in pair.split("/")] != [True, True]:
        raise argparse.ArgumentTypeError(
            f"got {pair!r}, expected {NEWEST} or the like of {PAIRS[0]}"
        )
    return pair


def run_pair(pair: str, folder: Path, arguments: list[str]) -> str:
    python = "{}.{}".format(*sys.version_info)
    environment = Environment(folder.resolve() / f"{pair.replace('/', '-')}-py{python}")
    try:
        if pair == NEWEST:
            print("Looking for the newest torch and torchvision.", flush=True)
            environment.pip_install("--upgrade", "torch", "torchvision")
        environment.install("test", *pins_of(pair))
    except subprocess.CalledProcessError:
        return f"{pair}, Python {python}: did not install"
    found = subprocess.check_output([str(environment.interpreter), "-c", PRINT_VERSIONS], text=True)
    print(f"Testing {found}", flush=True)
    try:
        environment.pytest(arguments)
    except subprocess.CalledProcessError:
        return f"{found}, Python {python}: FAILED"
    return f"{found}, Python {python}: passed"


def pins_of(pair: str) -> list[str]:
    if pair == NEWEST:
        return []
    torch, torchvision = pair.split("/")
    pins = [f"torch=={torch}", f"torchvision=={torchvision}"]
    if torch.startswith(("2.1.", "2.2.")):  # they need NumPy 1 and pkg_resources, but do not say so
        pins += ["numpy<2", "setuptools<81"]
        if sys.version_info < (3, 10):
            # The last transformers for Python 3.9 fails beside this torch, which imports it.
            pins.append("transformers<4.56")
    return pins


if __name__ == "__main__":
    functions = (example, test, slow, docs, pictures, models, exports, lint, wheels, platforms)
    tasks = {task.__name__: task for task in (*functions, versions, tritons, devices)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=tasks)
    try:
        tasks[parser.parse_args(sys.argv[1:2]).task](sys.argv[2:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
