"""Sets up .venv and runs a task in it: python dev.py example | test | lint [arguments]."""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# Tests need these packages' own code, but not their heavy or GPU-only dependencies.
WITHOUT_DEPENDENCIES = ROOT / "tests" / "requirements-no-deps.txt"


def python(*arguments: object) -> None:
    code = subprocess.call([str(PYTHON), *map(str, arguments)], cwd=ROOT)
    if code:
        sys.exit(code)


def install(extra: str) -> None:
    """Installs again only when a requirement or the C++ source has changed."""
    sources = [ROOT / "pyproject.toml", ROOT / "setup.py", WITHOUT_DEPENDENCIES]
    sources += sorted(ROOT.glob("deform_compat/cpu/kernel/*"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    stamp = VENV / f"installed-{extra}"
    if stamp.exists() and stamp.read_text() == digest:
        return
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True)
    print(f"Installing into {VENV}. The first time takes a few minutes.", flush=True)
    python("-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
    if extra == "test":
        python("-m", "pip", "install", "--quiet", "--no-deps", "-r", WITHOUT_DEPENDENCIES)
    stamp.write_text(digest)


def example(arguments: list[str]) -> None:
    install("example")
    python("examples/train_digits.py", *arguments)


def test(arguments: list[str]) -> None:
    install("test")
    python("-m", "pytest", "--numprocesses=2", "--dist=loadfile", *arguments)


def lint(arguments: list[str]) -> None:
    install("lint")
    python("-m", "ruff", "check", *arguments)
    python("-m", "ruff", "format", "--check")
    python("-m", "mypy")


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (example, test, lint)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    tasks[options.task](options.arguments)
