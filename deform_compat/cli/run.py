"""Run a script or a module as `python` does, with the patch on there and in its children."""

from __future__ import annotations

import argparse
import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

from deform_compat.cli import embedded, enable
from deform_compat.settings import environment, marker
from deform_compat.settings.words import as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "deform-compat run [--settings WORDS] (script.py | -m module | -c code) ..."
    parser.add_argument("--settings", type=enable.checked, metavar="WORDS", help=enable.HELP)
    parser.set_defaults(python=[], refuse=parser.error)


def split_off_python_arguments(words: list[str]) -> tuple[list[str], list[str]]:
    """argparse must not see them: it would take the script's ``--help`` or ``--`` for its own."""
    if words[:1] != ["run"]:
        return words, []
    end = 1
    while end < len(words) and words[end].partition("=")[0] in ("--settings", "--help", "-h"):
        end += 2 if words[end] == "--settings" else 1
    return words[:end], words[end + (words[end : end + 1] == ["--"]) :]


def run(arguments: argparse.Namespace) -> int:
    if not arguments.python:
        arguments.refuse("name a script, or a module after -m")
    if obstacle := embedded.obstacle():
        print(f"deform-compat: {obstacle}", file=sys.stderr)
        return 1
    marker_path = marker.find()
    variables = {**os.environ, environment.VARIABLE: arguments.settings or _inherited(marker_path)}
    if marker_path is None:
        folders = [str(Path(__file__).with_name("bootstrap")), os.environ.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    command = [sys.executable, *arguments.python]
    if sys.platform != "win32":
        os.execve(sys.executable, command, variables)
    else:
        # Windows cannot replace a process. Its console sends Ctrl-C to both; the script decides.
        for interrupt in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(interrupt, lambda *_: None)
        # sys.exit() takes a signed number, and would turn a crash's 0xC0000005 into -1.
        return ctypes.c_int32(subprocess.call(command, env=variables)).value


def _inherited(marker_path: str | None) -> str:
    """The environment's settings if they are on. Being asked to run the patch outranks an off."""
    words = environment.asked_for(marker_path)
    return as_text(words.settings) if words and words.settings else "1"
