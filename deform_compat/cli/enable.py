"""Switch the patch on for every Python process of this environment."""

from __future__ import annotations

import argparse
import sys

from deform_compat.cli import disable, settings_argument
from deform_compat.startup import marker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", help=settings_argument.HELP)
    parser.set_defaults(refuse=parser.error)


def run(arguments: argparse.Namespace) -> int:
    try:
        settings = settings_argument.checked(" ".join(arguments.settings) or "1")
    except argparse.ArgumentTypeError as error:
        arguments.refuse(str(error))
    if settings == "0":
        return disable.run(arguments)
    path = marker.find()
    if path is None:
        print(
            f"deform-compat: {sys.prefix} has no deform_compat.pth, so nothing would read the "
            f"setting. Install the package there with `pip install .`, without --target, or use "
            f"`deform-compat run`.",
            file=sys.stderr,
        )
        return 1
    try:
        marker.write(path, settings)
    except OSError as error:
        print(
            f"deform-compat: cannot write {path} ({error.strerror}). Set DEFORM_COMPAT={settings} "
            f"instead, or ask the environment's owner.",
            file=sys.stderr,
        )
        return 1
    print(f"The patch is on{'' if settings == '1' else f' ({settings})'} for new processes: {path}")
    disable.mention_override(settings)
    return 0
