"""A reader who types what a page says, in an environment of their own."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import deform_compat
from tests.docs.pages import blocks_of, lines_not_in, script_for
from tests.dormant.installs import Environment, copy_sources
from tests.support.processes import run_program

KERNELS = list(Path(deform_compat.__file__).parent.glob("cpu/_kernel_*"))
CAN_FOLLOW = [
    pytest.mark.skipif(os.name != "posix" or not shutil.which("bash"), reason="needs bash"),
    pytest.mark.skipif(torch.__version__ < "2.9", reason="the pages show a recent torch"),
    pytest.mark.skipif(not KERNELS, reason="the pages show the CPU kernel, which is not built"),
]
# The environment borrows these packages, but not their commands.
_COMMANDS = """
pip() { python -m pip "$@"; }
pytest() { python -m pytest "$@"; }
"""


class Reader:
    def __init__(self, folder):
        pytest.importorskip("pip", reason="this environment has no pip")
        self.environment = Environment(folder / "environment")
        self.environment.install(copy_sources(folder / "sources"))
        for kernel in KERNELS:  # That is quicker than compiling them again.
            shutil.copy(kernel, self.environment.site_packages / "deform_compat" / "cpu")

    def follow(self, page, folder, **variables):
        """Fails unless every command works and prints what the page shows. Gives the output."""
        blocks = blocks_of(page)
        (self.environment.site_packages / "deform_compat.enabled").unlink(missing_ok=True)
        variables = {
            "PATH": os.pathsep.join([str(self.environment.scripts), os.environ["PATH"]]),
            "PYTHONPATH": None,
            "CUDA_VISIBLE_DEVICES": "",
            "MPLBACKEND": "agg",
            **variables,
        }
        command = ("bash", "-ec", _COMMANDS + script_for(blocks))
        run = run_program(
            *command, cwd=folder, env=variables, stderr=subprocess.STDOUT, check=False
        )
        print(run.stdout)
        assert run.returncode == 0
        assert lines_not_in(run.stdout, blocks) == []
        return run.stdout
