"""Compiles the CPU kernel: with the machine's own compiler, or with zig for any platform."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from deform_compat.cpu.builds import ONNXRUNTIME, ONNXRUNTIME_SOURCES, SOURCES, source_digest

ZIG = "ziglang>=0.17.1,<0.18"
_OLDEST_MACOS_FOR_ZIG = 13
FLAGS = [
    *("-std=gnu++17", "-O3", "-g0", "-fno-exceptions", "-fno-rtti", "-fvisibility=hidden", "-fPIC"),
    # These follow the user's CXXFLAGS, where -ffast-math would drop the tests for NaN.
    *("-fno-fast-math", "-ffp-contract=fast"),
]
_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mtune=haswell"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
# zig would take minutes to build MinGW's start-up code, which only constructors of globals need.
_WINDOWS_LINK = [
    *("-nostdlib", "-Wl,--no-entry", "-lkernel32"),
    "-rtlib=compiler-rt",  # It has the stack probe that Windows needs for a frame of over 4 KiB.
    *(
        f"-lapi-ms-win-crt-{part}-l1-1-0"
        for part in ("environment", "heap", "math", "private", "runtime", "string")
    ),
]
_RECENT_COMPILER = """
#include <utility>
#if !defined(__clang__) && __GNUC__ < 9
#error
#endif
"""


class Target(NamedTuple):
    system: str  # as in sys.platform
    triple: str  # as zig names it
    wheel_tag: str

    def builds(self) -> dict[str, list[str]]:
        """One library each, so that no function built for one can be linked into another."""
        wider = {"avx2": _AVX2, "avx512": _AVX512} if self.triple.startswith("x86_64") else {}
        return {"baseline": [], **wider}


TARGETS = {
    "linux-x86_64": Target("linux", "x86_64-linux-gnu.2.17", "manylinux2014_x86_64"),
    "linux-aarch64": Target("linux", "aarch64-linux-gnu.2.17", "manylinux2014_aarch64"),
    "macos-arm64": Target("darwin", "aarch64-macos.11.0", "macosx_11_0_arm64"),
    "macos-x86_64": Target("darwin", "x86_64-macos.11.0", "macosx_11_0_x86_64"),
    "windows-x86_64": Target("win32", "x86_64-windows-gnu", "win_amd64"),
}


def this_target() -> Target | None:
    """That of the running Python, which need not be the processor's. None if the table lacks it."""
    if sys.platform == "win32":
        return TARGETS["windows-x86_64"] if sysconfig.get_platform() == "win-amd64" else None
    if sys.maxsize < 2**32 or (sys.platform == "linux" and platform.libc_ver()[0] != "glibc"):
        return None
    system = "macos" if sys.platform == "darwin" else sys.platform
    return TARGETS.get(f"{system}-{platform.machine()}")


def zig_has_a_wheel() -> bool:
    """Where it has none pip could not install it, and so not this package either."""
    if (
        sys.platform == "darwin"
        and int(platform.mac_ver()[0].split(".")[0]) < _OLDEST_MACOS_FOR_ZIG
    ):
        return False
    return this_target() is not None


def own_compiler() -> list[str] | None:
    """GCC 9 or later, or Clang, if there is one that works. MSVC has no vector notation."""
    if sys.platform == "win32":
        return None
    if sys.platform == "darwin" and "CXX" not in os.environ and not _works(["xcode-select", "-p"]):
        return None  # c++ is then a stub that opens a dialog
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    with tempfile.TemporaryDirectory() as folder:
        trial = ["-std=gnu++17", "-shared", "-fPIC", "-xc++", "-", "-o", f"{folder}/trial.so"]
        commands = map(shlex.split, names)
        return next((c for c in commands if _works([*c, *trial], _RECENT_COMPILER)), None)


def _works(command: list[str], text: str = "") -> bool:
    if not shutil.which(command[0]):
        return False
    return subprocess.run(command, input=text.encode(), capture_output=True).returncode == 0


def libraries_for(target: Target | None) -> list[str]:
    return [*_instruction_sets(target), ONNXRUNTIME]


def _instruction_sets(target: Target | None) -> dict[str, list[str]]:
    return target.builds() if target else {"baseline": []}


def source_units(target: Target | None, build: str) -> list[list[str]]:
    """The compiler's arguments for each object file of a library."""
    sets = _instruction_sets(target)
    if build != ONNXRUNTIME:
        return [[*sets[build], f"-DSOURCE_DIGEST={source_digest()}", str(SOURCES / "kernel.cpp")]]
    sums = str(ONNXRUNTIME_SOURCES / "sums.cpp")
    units = [[*flags, f"-DSUMS=sums_{name}", sums] for name, flags in sets.items()]
    wider = ["-DHAS_WIDER_BUILDS"] if len(sets) > 1 else []
    return [[*wider, str(ONNXRUNTIME_SOURCES / "operators.cpp")], *units]


def compile_with(compiler: list[str], target: Target | None, build: str, library: Path) -> None:
    users = shlex.split(" ".join(os.environ.get(name, "") for name in ("CXXFLAGS", "LDFLAGS")))
    command = [*compiler, *users, *FLAGS, "-pthread"]
    if target and target.system == "darwin":  # a universal compiler may default to the other one
        command += ["-arch", platform.machine()]
    with tempfile.TemporaryDirectory() as folder:
        objects = _compile_units(command, source_units(target, build), folder)
        _run(*command, *objects, "-shared", "-o", library)


def compile_with_zig(target: Target, build: str, library: Path) -> None:
    zig = _find_zig()
    with tempfile.TemporaryDirectory() as folder:  # for the files that a linker leaves beside it
        command = [str(zig), "c++", "-target", target.triple, *FLAGS, "-Werror=global-constructors"]
        objects = _compile_units(command, source_units(target, build), folder)
        # Linked as C, so that it needs no C++ library.
        flags = ["-O3", "-shared", "-s", *(_WINDOWS_LINK if target.system == "win32" else [])]
        linked = Path(folder, library.name)
        _run(zig, "cc", "-target", target.triple, *objects, *flags, "-o", linked)
        shutil.copy(linked, library)


def _compile_units(command: list[str], units: list[list[str]], folder: str) -> list[Path]:
    objects = [Path(folder, f"{number}.o") for number in range(len(units))]
    for unit, path in zip(units, objects):
        _run(*command, *unit, "-c", "-o", path)
    return objects


def _find_zig() -> Path:
    if (spec := find_spec("ziglang")) and spec.origin:
        return Path(spec.origin).with_name("zig")
    # An embedded Python, such as ComfyUI's, cannot import what pip installed for the build.
    if sys.platform == "win32" and (script := shutil.which("python-zig")):
        return Path(script).parents[1] / "Lib/site-packages/ziglang/zig"
    raise FileNotFoundError("there is no C++ compiler, and ziglang is not installed")


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)
