"""A real Python and torch for Windows, under Wine, and for Arm Linux, under QEMU."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

PYTHON = "3.11"
_TOOLS = ("pip", "setuptools", "build", "pytest", "hypothesis", "scikit-learn", "onnx")
# Named here, since pip would judge torch's own list for this machine and not for the other one.
_FOR_TORCH = (
    "numpy",
    "pillow",
    "filelock",
    "typing-extensions",
    "sympy",
    "networkx",
    "jinja2",
    "fsspec",
)
# Wine's own C library lacks crealf. With its C++ library, some runs crash on a corrupt heap.
_MICROSOFTS_RUNTIME = (
    *("ucrtbase", "vcruntime140", "vcruntime140_1", "concrt140", "vcomp140"),
    *("msvcp140", "msvcp140_1", "msvcp140_2", "msvcp140_atomic_wait"),
)


class Emulator:
    programs: Sequence[str]  # needed on the path, beside micromamba
    conda_platform: str
    conda_packages: Sequence[str]
    pip_platforms: Sequence[str]
    torch: Sequence[str]
    packages: Sequence[str] = ()
    site_packages: str
    home_name = "python"

    def __init__(self, folder: Path) -> None:
        self.home = folder / self.home_name
        self.variables: dict[str, str] = {}

    def prepare(self) -> None:
        """Downloads once, and again when a list above changes."""
        if missing := [name for name in ("micromamba", *self.programs) if not shutil.which(name)]:
            raise FileNotFoundError(f"it needs {', '.join(missing)} on the path")
        conda = [f"python={PYTHON}", *self.conda_packages]
        packages = [*_FOR_TORCH, *_TOOLS, *self.packages]
        stamp, wanted = self.home / "prepared", " ".join([*conda, *self.torch, *packages])
        if stamp.exists() and stamp.read_text() == wanted:
            return
        print(f"Installing into {self.home}. The first time takes a few minutes.", flush=True)
        shutil.rmtree(self.home, ignore_errors=True)
        where = ["--prefix", str(self.home), "--platform", self.conda_platform]
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.check_call(["micromamba", "create", "-qy", *where, *channel, *conda])
        # conda has put its own pip there, on Windows too.
        shutil.rmtree(self.home / f"lib/python{PYTHON}/site-packages")
        target = ["--target", self.home / self.site_packages]
        self._install(*target, *packages)
        self._install(*target, "--no-deps", *self.torch)
        self.finish()
        stamp.write_text(wanted)

    def _install(self, *arguments: object) -> None:
        """This machine's pip, choosing wheels for the other."""
        platforms = [f"--platform={name}" for name in self.pip_platforms]
        options = ["--quiet", "--only-binary=:all:", f"--python-version={PYTHON}", *platforms]
        subprocess.check_call(
            [sys.executable, "-m", "pip", "install", *map(str, arguments), *options]
        )

    def finish(self) -> None:
        raise NotImplementedError

    def python(self) -> list[str]:
        raise NotImplementedError


class Wine(Emulator):
    programs = ("wine",)
    conda_platform, conda_packages = "win-64", ("vc14_runtime",)
    pip_platforms, torch = ("win_amd64",), ("torch==2.14.1", "torchvision==0.29.1")
    packages = ("colorama", "onnxruntime", "pytest-xdist")
    site_packages = "Lib/site-packages"
    home_name = "naïve 目录"  # with a space, and letters in and out of the code page

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.variables = {
            "WINEPREFIX": str(folder / "prefix"),
            "WINEDEBUG": "-all",
            # Switched off: two download dialogs, and a debugger that would wait for ever.
            "WINEDLLOVERRIDES": f"{','.join(_MICROSOFTS_RUNTIME)}=n,b;mscoree,mshtml,winedbg.exe=d",
            "KMP_AFFINITY": "disabled",  # or Intel's OpenMP aborts
            "LC_ALL": "C.UTF-8",  # for file names; Python's pipes are still in cp1252
        }

    def finish(self) -> None:
        shutil.rmtree(self.home / "lib")  # Wine could take it for Lib

    def python(self) -> list[str]:
        return ["wine", str(self.home / "python.exe")]


class Qemu(Emulator):
    programs = ("qemu-aarch64",)
    conda_platform, conda_packages = "linux-aarch64", ("sysroot_linux-aarch64=2.28",)
    pip_platforms = ("manylinux_2_28_aarch64", "manylinux2014_aarch64")
    torch = ("torch==2.9.1", "torchvision==0.24.1")  # the newest release needs CUDA's libraries
    packages = ("onnxruntime==1.22.0",)  # the newest release crashes as it loads under QEMU
    site_packages = f"lib/python{PYTHON}/site-packages"

    def finish(self) -> None:
        """A script that Python takes for its executable, so that its children are emulated too."""
        root = self.home / "aarch64-conda-linux-gnu/sysroot"
        qemu = shlex.join(["qemu-aarch64", "-cpu", "cortex-a72", "-L", str(root)])
        program, script = self.home / f"bin/python{PYTHON}", Path(self.python()[0])
        script.write_text(f'#!/bin/sh\nexec {qemu} -0 "$0" {shlex.quote(str(program))} "$@"\n')
        os.chmod(script, 0o755)

    def python(self) -> list[str]:
        return [str(self.home / "bin/emulated-python")]
