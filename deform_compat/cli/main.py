"""The entry point of ``deform-compat``.

Each command is a module with ``run(arguments) -> int``, and perhaps ``add_arguments(parser)``. The
first line of its docstring is its help. It imports torch only inside ``run``, so that ``--help``
is quick, and works where torch is broken.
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A path may have letters that the console's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _parse(sys.argv[1:] if words is None else list(words))
    # The commands compare with torchvision's own kernel, so an auto-patch must not hide it.
    unpatch()
    stop_watching = rescue.watch()
    try:
        status: int = arguments.command.run(arguments)
    finally:
        stop_watching()
    return status


def _parse(words: list[str]) -> argparse.Namespace:
    our_words, python_arguments = split_off_python_arguments(words)
    # If a command is named, the others' modules need not be imported.
    names_a_command = len(words) > 0 and words[0] in COMMANDS
    commands = [words[0]] if names_a_command else COMMANDS
    arguments = _parser(commands).parse_args(our_words)
    arguments.python_arguments = python_arguments
    return arguments


def _parser(commands: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="deform-compat",
        description="Deformable convolution and attention for PyTorch on any device.",
    )
    parser.add_argument("--version", action="version", version=f"deform-compat {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in commands:
        command = importlib.import_module(f"deform_compat.cli.{name}")
        docstring = command.__doc__ or ""  # python -OO removes it.
        summary = docstring.partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        # A command calls ``arguments.usage_error(message)`` to exit as argparse would.
        subparser.set_defaults(command=command, usage_error=subparser.error)
        if hasattr(command, "add_arguments"):
            command.add_arguments(subparser)
    return parser
