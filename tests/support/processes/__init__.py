"""Other processes, for what cannot be undone or may crash.

To run a whole test in another process, give it the ``other_process`` marker (see ``plugin.py``).

To run a program and look at its output or its exit status, call ``run_code``, ``run_python`` or
``run_program``. Each is a special case of the next, and ``start_program`` is under them all.
"""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
TIMEOUT = 600  # seconds, for one program or one test
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}  # That is Linux's name for it.


def slow(*values):
    """One case of a parametrized test, for the slow run only."""
    return pytest.param(*values, marks=pytest.mark.slow)


def start_program(*command, env=None, cwd=ROOT, **options):
    """Starts a program, with its output in pipes. The other options are those of ``Popen``.

    ``env`` is added to this process's variables. A value of None removes the variable.
    """
    variables = {**os.environ, **(env or {})}
    options.setdefault("stdout", subprocess.PIPE)
    options.setdefault("stderr", subprocess.PIPE)
    return subprocess.Popen(
        [str(word) for word in command],
        env={name: value for name, value in variables.items() if value is not None},
        cwd=cwd,
        **options,
    )


def run_program(*command, check=True, **options):
    """Runs a program to its end. With ``check``, the test fails if the program does."""
    with start_program(*command, text=True, errors="replace", **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=TIMEOUT)
        except BaseException:
            process.kill()
            raise
    if check:
        assert process.returncode == 0, stdout + stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def with_checkout_on_path(env=None):
    """``env`` with a PYTHONPATH that finds this checkout, unless it has its own PYTHONPATH."""
    folders = [str(ROOT)]
    if inherited := os.environ.get("PYTHONPATH"):
        folders.append(inherited)
    return {"PYTHONPATH": os.pathsep.join(folders), **(env or {})}


def under_torchrun(ranks):
    """Python's arguments for a job on the loopback interface. The job needs ``LOOPBACK`` too."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    return [
        *("-m", "torch.distributed.run", f"--nproc_per_node={ranks}"),
        *("--master_addr=127.0.0.1", f"--master_port={free_port}"),
    ]


def run_python(*arguments, env=None, **options):
    return run_program(sys.executable, *arguments, env=with_checkout_on_path(env), **options)


def run_code(code, **options):
    return run_python("-c", textwrap.dedent(code), **options)
