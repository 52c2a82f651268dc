"""Runs a project's own script as it is, with what it asks of CUDA sent to the CPU."""

from __future__ import annotations

import os
import re
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from recipes.comparison import require

# With strict, the script fails unless its calls reach us.
SETTINGS = "fast,extensions,cuda_as=cpu,strict,report"
# torch reads only tensors from a checkpoint unless told so. This is for files that a check wrote.
TRUSTING = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}

_HOST = "127.0.0.1"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Run(NamedTuple):
    output: str  # It holds stdout and stderr together.
    calls: list[int]  # There is a count for each report that was printed.
    ranks: int

    def require(self, holds: object, text: str) -> None:
        """Reports a row, which also fails unless the calls of every rank reached us."""
        require(holds and len(self.calls) == self.ranks, f"{text}; calls {self.calls}")


def run_script(
    *arguments: str | Path,
    ranks: int = 1,
    folder: str = ".",
    variables: Mapping[str, str] | None = None,
) -> Run:
    """Runs Python with these arguments, under torchrun if there are several ranks."""
    launcher = _torchrun(ranks) if ranks > 1 else []
    process = subprocess.run(
        [sys.executable, *launcher, *arguments],
        cwd=folder,
        env={
            **os.environ,
            "DEFORM_COMPAT": SETTINGS,
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            **(variables or {}),
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(process.stdout, flush=True)
    process.check_returncode()
    counts = re.findall(r"(\d+) deformable calls? took", process.stdout)
    return Run(process.stdout, [int(count) for count in counts], ranks)


def _torchrun(ranks: int) -> list[str]:
    with socket.create_server((_HOST, 0)) as server:
        free_port = server.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        f"--master-addr={_HOST}",
        f"--master-port={free_port}",
    ]


def assignments(options: Mapping[str, object]) -> list[str]:
    return [f"{name}={value}" for name, value in options.items()]


def download_path(url: str) -> Path:
    """torch takes a file at this path for the download. The runner gives it a scratch folder."""
    folder = Path(os.environ["TORCH_HOME"], "hub", "checkpoints")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / url.rpartition("/")[2]


def save_as_from_a_gpu(contents: object, path: Path) -> None:
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        torch.save(contents, path)
