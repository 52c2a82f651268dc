"""Switch the patch on for every Python process of this environment."""

import argparse
import sys

from deform_compat.cli import disable, embedded
from deform_compat.settings import marker
from deform_compat.settings.words import Words, as_text

HELP = "as in DEFORM_COMPAT, such as fast or backend=portable,verify"


def checked(text: str) -> str:
    if (words := Words(text)).objection:
        raise argparse.ArgumentTypeError(words.objection)
    return as_text(words.settings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", help=HELP)
    parser.set_defaults(refuse=parser.error)


def run(arguments: argparse.Namespace) -> int:
    try:
        settings = checked(" ".join(arguments.settings) or "1")
    except argparse.ArgumentTypeError as error:
        arguments.refuse(str(error))
    if settings == "0":
        return disable.run(arguments)
    if obstacle := embedded.obstacle():
        print(f"deform-compat: {obstacle}", file=sys.stderr)
        return 1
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
        return disable.cannot("write", path, error, settings)
    print(f"The patch is on{'' if settings == '1' else f' ({settings})'} for new processes: {path}")
    disable.mention_override(settings)
    return 0
