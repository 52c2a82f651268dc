"""The entry point of ``deform-compat``.

Each command is a module with ``run(arguments) -> int``, and perhaps ``add_arguments(parser)``. The
first line of its docstring is its help, and it imports torch only inside ``run``.
"""

from __future__ import annotations

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from deform_compat import __version__, unpatch
from deform_compat.cli.run import split_off_python_arguments
from deform_compat.patching import rescue

COMMANDS = ("info", "check", "bench", "run", "enable", "disable")


def main(words: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if words is None else words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path may have letters that its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    words, for_python = split_off_python_arguments(words)
    arguments = _parser(words).parse_args(words)
    if for_python:
        arguments.python = for_python
    # The commands compare with torchvision's own kernel, so an auto-patch must not hide it.
    unpatch()
    stop_watching = rescue.watch()
    try:
        status: int = arguments.command.run(arguments)
    finally:
        stop_watching()
    return status


def _parser(words: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="deform-compat", description="Deformable convolution for PyTorch on any device."
    )
    parser.add_argument("--version", action="version", version=f"deform-compat {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in words[:1] if words and words[0] in COMMANDS else COMMANDS:
        command = importlib.import_module(f"deform_compat.cli.{name}")
        summary = (command.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=command)
        if hasattr(command, "add_arguments"):
            command.add_arguments(subparser)
    return parser
