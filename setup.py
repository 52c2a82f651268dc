"""The parts of the build that pyproject.toml cannot express: the CPU kernel and the .pth file."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

KERNEL = Path("deform_compat/cpu/kernel")
FLAGS = [
    "-std=gnu++17",
    "-O3",
    "-g0",
    "-ffp-contract=fast",
    "-fno-exceptions",
    "-fvisibility=hidden",
]
AVX2 = ["-mavx2", "-mfma", "-mtune=haswell"]


def instruction_sets() -> dict[str, list[str]]:
    """One library each, so that no function built for one can be linked into another."""
    if sys.platform == "linux" and platform.machine() == "x86_64":
        return {"baseline": [], "avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512vl"]}
    return {"baseline": []}


class BuildPlainLibraries(build_ext):
    """The kernel is loaded with ctypes and uses nothing of Python's, so its name has no version."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_suffix(".so"))


class BuildWithStartupFile(build_py):
    """Only a .pth file at the root of the wheel runs at start-up and leaves with the package."""

    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from build_lib, but is installed from install_lib.
        editable = getattr(self, "editable_mode", False)
        root = self.get_finalized_command("install").install_lib if editable else self.build_lib
        self.mkpath(root)
        self.copy_file("deform_compat.pth", str(Path(root, "deform_compat.pth")))


setup(
    cmdclass={"build_ext": BuildPlainLibraries, "build_py": BuildWithStartupFile},
    ext_modules=[
        Extension(
            f"deform_compat.cpu._kernel_{name}",
            sources=[(KERNEL / "kernel.cpp").as_posix()],
            depends=[path.as_posix() for path in sorted(KERNEL.glob("*.h"))],
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            optional=True,  # with no compiler, the portable back end takes over
        )
        for name, flags in instruction_sets().items()
    ],
)
