"""Builds the sdist, a wheel from it for each platform, and a pure wheel. Publishes nothing."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import lief

from deform_compat.cpu.builds import ONNXRUNTIME, SOURCES, file_name
from devtools.compilers import TARGETS, Target, libraries_for

ROOT = Path(__file__).resolve().parents[1]
DIST = ROOT / "dist"
WHEELS = ("none", "linux-x86_64", "linux-aarch64", "macos-arm64", "windows-x86_64")
# Every installation of the system has these.
_SYSTEM_LIBRARIES = {
    "linux": r"lib(c|m|dl|pthread)\.so\.\d|ld-linux.*",
    "darwin": r"/usr/lib/libSystem\.B\.dylib",
    "win32": r"KERNEL32\.dll|api-ms-win-crt-.*",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py wheels", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="target", help=f"default: {' '.join(WHEELS)}")
    names = parser.parse_args().targets or WHEELS
    if unknown := [name for name in names if name not in ("none", *TARGETS)]:
        parser.error(f"got {unknown[0]!r}, expected none, {', '.join(TARGETS)}")

    for old in DIST.glob("deform_compat-*"):
        old.unlink()
    sdist = _build("--sdist", ROOT, "none")
    with tempfile.TemporaryDirectory() as folder:  # which also shows that the sdist is complete
        with tarfile.open(sdist) as archive:
            archive.extractall(folder)
        (sources,) = Path(folder).iterdir()
        for name in names:
            inspect(_build("--wheel", sources, name), TARGETS.get(name))
    _tool("twine", "check", "--strict", *sorted(DIST.glob("deform_compat-*")))


def _build(kind: str, sources: Path, target: str) -> Path:
    print(f"Building the {'sdist' if kind == '--sdist' else f'wheel for {target}'}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        options = ("--quiet", "--no-isolation", "--outdir", folder)
        _tool("build", kind, *options, sources, DEFORM_COMPAT_TARGET=target)
        (built,) = Path(folder).iterdir()
        DIST.mkdir(exist_ok=True)
        return Path(shutil.move(built, DIST))


def inspect(wheel: Path, target: Target | None) -> None:
    """All that can be known of a wheel without running it."""
    tag = target.wheel_tag if target else "any"
    _require(wheel.name.endswith(f"-py3-none-{tag}.whl"), f"{wheel.name} has the wrong tag")
    builds = libraries_for(target) if target else []
    expected = {f"deform_compat/cpu/{file_name(build, target.system)}" for build in builds}
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        found = {name for name in archive.namelist() if "/_kernel_" in name}
        _require(found == expected, f"{wheel.name} holds {found}, expected {expected}")
        _require("deform_compat.pth" in archive.namelist(), f"{wheel.name} has no .pth file")
        for name in sorted(found):
            _inspect_library(Path(archive.extract(name, folder)), target)
    if target and target.system == sys.platform == "linux":
        report = " ".join(_tool("auditwheel", "show", wheel, capture=True).split())
        verdict = re.search(r'consistent with the following platform tag: "(\w+?)"', report)
        glibc = verdict and re.match(r"manylinux_2_(\d+)_", verdict[1])
        _require(glibc and int(glibc[1]) <= 17, f"auditwheel says: {report}")
        print(f"  auditwheel: {verdict[1]}", flush=True)


def _inspect_library(path: Path, target: Target) -> None:
    binary = lief.parse(path)
    processor = binary.abstract.header.architecture.name
    wanted = "X86_64" if target.triple.startswith("x86_64") else "ARM64"
    _require(processor == wanted, f"{path.name} is for {processor}, expected {wanted}")

    exported = {function.name.lstrip("_") for function in binary.exported_functions}
    _require(not (missing := _entry_points(path) - exported), f"{path.name} lacks {missing}")

    needed = list(binary.abstract.libraries)
    if target.system == "darwin":
        needed = [name for name in needed if not name.endswith(path.name)]  # its own name
        is_signed = binary.has_code_signature or wanted != "ARM64"
        _require(is_signed, f"{path.name} has no signature, so macOS would refuse it")
    foreign = [name for name in needed if not re.fullmatch(_SYSTEM_LIBRARIES[target.system], name)]
    _require(not foreign, f"{path.name} needs {foreign}")
    print(
        f"  {path.name}: {processor}, {len(exported)} functions, system libraries only", flush=True
    )


def _entry_points(library: Path) -> set[str]:
    if ONNXRUNTIME in library.name:
        return {"RegisterCustomOps"}
    stages = re.findall(r"^STAGE\((\w+)", (SOURCES / "kernel.cpp").read_text(), re.MULTILINE)
    _require(stages, "kernel.cpp no longer lists its stages as this script expects")
    return {"source_digest", *(f"{stage}_float{bits}" for stage in stages for bits in (32, 64))}


def _require(holds: object, fault: str) -> None:
    if not holds:
        sys.exit(f"error: {fault}")


def _tool(name: str, *arguments: object, capture: bool = False, **variables: str) -> str:
    return subprocess.run(
        [sys.executable, "-m", name, *map(str, arguments)],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE if capture else None,
        text=True,
        check=True,
    ).stdout


if __name__ == "__main__":
    main()
