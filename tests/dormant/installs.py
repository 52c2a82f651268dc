"""Real installs outside the checkout, in light environments that borrow the running torch."""

import os
import shutil
import sys
import venv
from pathlib import Path

import deform_compat
from tests.support.processes import ROOT, run_program

NO_COMPILER = {"DEFORM_COMPAT_TARGET": "none"}
_SOURCES = (
    "pyproject.toml",
    "setup.py",
    "README.md",
    "deform_compat.pth",
    "MANIFEST.in",
    ".gitignore",
)


def copy_sources(folder):
    built = shutil.ignore_patterns("__pycache__", "*.so", "*.dll")
    for package in (Path(deform_compat.__file__).parent, ROOT / "devtools"):
        shutil.copytree(package, folder / package.name, ignore=built)
    for name in _SOURCES:
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, folder)
    return folder


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=os.name == "posix")
        self.scripts = folder / ("bin" if os.name == "posix" else "Scripts")
        self.site_packages = next(folder.rglob("site-packages"))
        # These folders are searched for modules, but their own .pth files do not run.
        borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
        (self.site_packages / "borrowed.pth").write_text(f"import sys; sys.path += {borrowed!a}")

    def run(self, program, *arguments, env=None, check=True):
        """Runs one of the environment's programs, which cannot import from the checkout."""
        variables = {"PYTHONPATH": None, **(env or {})}
        program = self.scripts / program
        return run_program(program, *arguments, env=variables, cwd=self.folder, check=check)

    def install(self, source):
        offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
        self.run("python", "-m", "pip", "install", "-I", *offline, source, env=NO_COMPILER)
        return self
