"""Run a script or a module as `python` does, with the patch on there and in its children."""

from __future__ import annotations

import argparse
import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

from deform_compat.cli import embedded, switching
from deform_compat.settings import environment, marker
from deform_compat.settings.words import as_text

_OUR_OPTIONS = ("--settings", "--help", "-h")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "deform-compat run [--settings WORDS] (script.py | -m module | -c code) ..."
    parser.add_argument(
        "--settings", type=switching.parse_settings, metavar="WORDS", help=switching.SETTINGS_HELP
    )


def split_off_python_arguments(words: list[str]) -> tuple[list[str], list[str]]:
    """Splits a command line into our words and those for Python, which only ``run`` has.

    argparse must not see Python's: it would take the script's ``--help`` or ``--`` for its own.
    """
    if not words or words[0] != "run":
        return words, []
    ours = ["run"]
    rest = words[1:]
    while rest and rest[0].partition("=")[0] in _OUR_OPTIONS:
        option = rest.pop(0)
        ours.append(option)
        if option == "--settings" and rest:  # Its value is the next word.
            ours.append(rest.pop(0))
    if rest and rest[0] == "--":
        rest.pop(0)
    return ours, rest


def run(arguments: argparse.Namespace) -> int:
    if not arguments.python_arguments:
        arguments.usage_error("name a script, or a module after -m")
    if obstacle := embedded.obstacle():
        switching.print_error(obstacle)
        return 1
    command = [sys.executable, *arguments.python_arguments]
    return _become(command, _variables(arguments.settings))


def _variables(settings: str | None) -> dict[str, str]:
    """The environment in which a new Python starts with the patch on."""
    marker_path = marker.find()
    variables = dict(os.environ)
    variables[environment.VARIABLE] = settings or _inherited_settings(marker_path)
    if marker_path is None:
        # No deform_compat.pth would read the variable, so our sitecustomize.py has to.
        folders = [str(Path(__file__).with_name("bootstrap"))]
        if inherited := os.environ.get("PYTHONPATH"):
            folders.append(inherited)
        variables["PYTHONPATH"] = os.pathsep.join(folders)
    return variables


def _inherited_settings(marker_path: str | None) -> str:
    """Those of the variable or the marker. If they say off, the user's ``run`` outranks them."""
    words = environment.asked_for(marker_path)
    if words is None or words.settings is None:
        return switching.ON
    return as_text(words.settings)


def _become(command: list[str], variables: dict[str, str]) -> int:
    """Replaces this process. Windows cannot, so there it waits for a child's exit status."""
    if sys.platform != "win32":
        os.execve(sys.executable, command, variables)
    else:
        # The console sends Ctrl-C to both processes, and the script is the one to decide.
        for interrupt in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(interrupt, lambda number, frame: None)
        status = subprocess.call(command, env=variables)
        # sys.exit() takes a signed number, and would turn a crash's 0xC0000005 into -1.
        return ctypes.c_int32(status).value
