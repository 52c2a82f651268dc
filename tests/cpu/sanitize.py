"""Runs the kernel's tests under AddressSanitizer and UBSan: python -m tests.cpu.sanitize.

Each vector width is built, in instructions that this processor has. So the 64-byte code is
checked on a machine without AVX-512 too, with an emulator of its bfloat16 instructions.
On x86-64 its AMX instructions go to their own emulator, which checks each row of a tile.
Any arguments go to pytest, in place of the usual tests. It needs Linux and GCC.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from deform_compat.cpu.builds import ONNXRUNTIME, SOURCES, file_name, source_digest
from devtools import compilers
from tests.cpu import amx_emulator
from tests.support.native import compiler_problem

ROOT = Path(__file__).resolve().parents[2]
FLAGS = ["-std=gnu++17", "-O1", "-g", "-shared", "-fPIC", "-Wno-psabi"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
TESTS = [
    "tests/cpu/test_parity.py",
    "tests/cpu/test_work_splitting.py",
    "tests/cpu/test_bfloat16_products.py",
    "tests/cpu/test_amx_probe.py",
    "tests/cpu/amx_emulator",
    "tests/operators",
    # These test the other back ends.
    "--ignore-glob=tests/operators/test_parity_on_*.py",
]


def send_amx_to_emulator(header):
    """A build without AVX-512 traps in place of each AMX instruction. This puts them back.

    They are marked for the emulator, since a real unit would run them unchecked.
    """
    trapping = "#define AMX(...) __builtin_trap()"
    emulated = f'#include "{amx_emulator.SOURCES / "marker.h"}"\n#define AMX EMULATED'
    text = header.read_text()
    assert trapping in text, f"{header.name} no longer has the line that is to be replaced"
    header.write_text(text.replace(trapping, emulated))


def build(folder, vector_bytes):
    """The library passes for the baseline build, which every processor may load."""
    shutil.copytree(SOURCES, folder, dirs_exist_ok=True)
    if vector_bytes == 64:
        shutil.copy(ROOT / "tests/cpu/emulated_pairs.h", folder / "pairs.h")
        if compiler_problem() is None:
            send_amx_to_emulator(folder / "amx.h")
    defines = [f"-DVECTOR_BYTES={vector_bytes}", f"-DSOURCE_DIGEST={source_digest()}"]
    files = [folder / "kernel.cpp", "-o", folder / file_name("baseline")]
    subprocess.run(["g++", *FLAGS, *SANITIZERS, *defines, *files], check=True)


def build_for_onnx_runtime(folder):
    flags = ["g++", *SANITIZERS, "-Wno-psabi"]
    target = compilers.this_target()
    compilers.compile_with(flags, target, ONNXRUNTIME, folder / file_name(ONNXRUNTIME))


def gcc_library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def run_tests(folder, arguments):
    environment = {
        **os.environ,
        "KERNEL_UNDER_TEST": str(folder),
        "LD_PRELOAD": f"{gcc_library('libasan.so')} {gcc_library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch leave much behind on purpose.
    }
    options = ["-q", "-rf", "-m", "not exports", "--capture=sys"]
    command = [sys.executable, "-m", "pytest", *options, *arguments]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)


def main():
    if not sys.argv[1:]:
        print("The library for ONNX Runtime", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            build_for_onnx_runtime(Path(folder))
            run_tests(folder, ["tests/export/test_library.py"])
    for vector_bytes in (16, 32, 64):
        print(f"Vectors of {vector_bytes} bytes", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            build(Path(folder), vector_bytes)
            run_tests(folder, sys.argv[1:] or TESTS)


if __name__ == "__main__":
    main()
