"""Builds the C++ libraries that tests load, such as emulators, and keeps them for later runs."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE = Path(__file__).resolve().parents[2] / "build" / "test_libraries"
_FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC")


def compiler_problem() -> str | None:
    """The reason to skip a test that needs ``built_library``, if there is one."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "this is not Linux on x86-64"
    if _compiler() is None:
        return "there is no C++ compiler"
    return None


def built_library(source: Path, name: str, *flags: str) -> Path:
    """The shared library made of one C++17 file, alone in its folder and called ``name``.

    The file may include headers from its own folder and those below it.
    The flags come last, so they may name libraries to link or replace the usual ``-O2``.
    """
    library = CACHE / _digest(source, name, flags) / name
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    # Another process may be building it too. A rename shows that process a whole file or none.
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        unfinished = Path(scratch) / name
        command = [_compiler(), *_FLAGS, f"-I{source.parent}", source, "-o", unfinished, *flags]
        compiled = subprocess.run(command, capture_output=True, text=True, check=False)
        if compiled.returncode != 0:
            raise RuntimeError(f"{source} did not compile:\n{compiled.stderr}")
        os.replace(unfinished, library)
    return library


def _compiler():
    found = (shutil.which(name) for name in ("g++", "c++", "clang++"))
    return next(filter(None, found), None)


def _digest(source, name, flags):
    folder = source.parent
    files = sorted([*folder.rglob("*.h"), *folder.rglob("*.cpp")])
    contents = [(file.relative_to(folder).as_posix(), file.read_bytes()) for file in files]
    recipe = (_compiler(), _FLAGS, flags, source.name, name, contents)
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]
