"""Runs the kernel's tests under AddressSanitizer and UBSan: python -m tests.cpu.sanitize.

Each vector width is built, in instructions that this processor has. So the 64-byte code is
checked on a machine without AVX-512 too, with an emulator of its bfloat16 instructions.
Needs Linux and GCC.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from deform_compat.cpu.builds import source_digest

ROOT = Path(__file__).resolve().parents[2]
FLAGS = "-std=gnu++17 -O1 -g -shared -fPIC -Wno-psabi -fno-sanitize-recover=all"
CHECKS = "-fsanitize=address,undefined,float-cast-overflow"
TESTS = ["tests/cpu/test_parity.py", "tests/cpu/test_work_splitting.py", "tests/operators"]
TESTS += ["tests/cpu/test_bfloat16_products.py"]


def runtime(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


for width in (16, 32, 64):
    with tempfile.TemporaryDirectory() as folder:
        print(f"Vectors of {width} bytes", flush=True)
        shutil.copytree(ROOT / "deform_compat/cpu/kernel", folder, dirs_exist_ok=True)
        if width == 64:
            shutil.copy(ROOT / "tests/cpu/emulated_pairs.h", f"{folder}/pairs.h")
        source, target = f"{folder}/kernel.cpp", f"{folder}/_kernel_baseline.so"
        defines = [f"-DVECTOR_BYTES={width}", f"-DSOURCE_DIGEST={source_digest()}"]
        build = ["g++", *FLAGS.split(), CHECKS, *defines, source, "-o", target]
        subprocess.run(build, check=True)
        environment = {
            **os.environ,
            "KERNEL_UNDER_TEST": folder,
            "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
            "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch leave much behind on purpose
        }
        tests = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-rf",
            "-m",
            "not exports",
            "--capture=sys",
            *(sys.argv[1:] or TESTS),
        ]
        subprocess.run(tests, cwd=ROOT, env=environment, check=True)
