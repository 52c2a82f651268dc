"""The parts of the build that pyproject.toml cannot express: the CPU kernel and the .pth file.

DEFORM_COMPAT_TARGET names a platform to build for with zig, or is "none" to leave the kernel out.
"""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).resolve().parent))

from deform_compat.cpu.builds import file_name
from devtools import compilers

ASKED = os.environ.get("DEFORM_COMPAT_TARGET", "")
if ASKED not in ("", "none", *compilers.TARGETS):
    sys.exit(f"DEFORM_COMPAT_TARGET is {ASKED!r}, expected none, {', '.join(compilers.TARGETS)}")
TARGET = compilers.TARGETS.get(ASKED) if ASKED else compilers.this_target()
COMPILER = None if ASKED else compilers.own_compiler()
BUILDS = compilers.libraries_for(TARGET) if TARGET or COMPILER else []
PREFIX = "deform_compat.cpu._kernel_"


class BuildCtypesLibraries(build_ext):
    """The kernel is loaded with ctypes and uses nothing of Python's, so its name has no version."""

    def finalize_options(self) -> None:
        super().finalize_options()
        if self.parallel is None:
            self.parallel = True  # Each library takes one core for about twenty seconds.

    def get_ext_filename(self, fullname: str) -> str:
        *package, name = fullname.split(".")
        system = TARGET.system if TARGET else sys.platform
        return str(Path(*package, file_name(name.removeprefix("_kernel_"), system)))

    def build_extension(self, extension: Extension) -> None:
        build, library = extension.name.removeprefix(PREFIX), self.get_ext_fullpath(extension.name)
        Path(library).parent.mkdir(parents=True, exist_ok=True)
        Path(library).unlink(missing_ok=True)
        try:
            if COMPILER:
                compilers.compile_with(COMPILER, TARGET, build, Path(library))
            else:
                compilers.compile_with_zig(TARGET, build, Path(library))
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error


class BuildWithStartupFile(build_py):
    """Only a .pth file at the root of the wheel runs at start-up and leaves with the package."""

    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from build_lib, but is installed from install_lib.
        editable = getattr(self, "editable_mode", False)
        root = self.get_finalized_command("install").install_lib if editable else self.build_lib
        self.mkpath(root)
        self.copy_file("deform_compat.pth", str(Path(root, "deform_compat.pth")))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", TARGET.wheel_tag if ASKED and TARGET else super().get_tag()[2]


setup(
    cmdclass={
        "build_ext": BuildCtypesLibraries,
        "build_py": BuildWithStartupFile,
        "bdist_wheel": WheelForAnyPython,
    },
    # Optional, since the portable back end takes over. Not so in a wheel that promises a platform.
    ext_modules=[Extension(PREFIX + build, sources=[], optional=not ASKED) for build in BUILDS],
    setup_requires=[compilers.ZIG]
    if TARGET and not COMPILER and compilers.zig_has_a_wheel()
    else [],
    # What a build for one target leaves behind must not get into the wheel for another.
    options={"build": {"build_base": f"build/{ASKED}"}} if ASKED else {},
)
