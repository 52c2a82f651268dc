"""Real installs outside the checkout, in light environments that borrow the running torch."""

import os
import shutil
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

from tests.support.processes import ROOT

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
    for name in ("deform_compat", "devtools"):
        shutil.copytree(ROOT / name, folder / name, ignore=built)
    for name in _SOURCES:
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, folder)
    return folder


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.site_packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
        # A folder named in a .pth file is searched for modules, but its own .pth files do not run.
        (self.site_packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def run(self, program, *arguments, env=None):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(
            [self.folder / "bin" / program, *map(str, arguments)],
            env={**inherited, **(env or {})},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    def install(self, source):
        offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
        self.run("python", "-m", "pip", "install", "-I", *offline, source, env=NO_COMPILER)
        return self
