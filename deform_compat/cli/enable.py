"""Switch the patch on for every Python process of this environment."""

import argparse
import sys

from deform_compat.cli import disable, embedded, switching
from deform_compat.settings import marker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", help=switching.SETTINGS_HELP)


def run(arguments: argparse.Namespace) -> int:
    # The words may contradict each other, so they are checked together, and not by argparse.
    text = " ".join(arguments.settings)
    try:
        settings = switching.parse_settings(text or switching.ON)
    except argparse.ArgumentTypeError as error:
        arguments.usage_error(str(error))
    if settings == switching.OFF:
        return disable.run(arguments)

    if obstacle := embedded.obstacle():
        switching.print_error(obstacle)
        return 1
    path = marker.find()
    if path is None:
        switching.print_error(
            f"{sys.prefix} has no deform_compat.pth, so nothing would read the setting. Install "
            f"the package there with `pip install .`, without --target, or use `deform-compat run`."
        )
        return 1
    try:
        marker.write(path, settings)
    except OSError as error:
        switching.print_marker_error("write", path, error, settings)
        return 1

    detail = "" if settings == switching.ON else f" ({settings})"
    print(f"The patch is on{detail} for new processes: {path}")
    switching.mention_overriding_variable(settings)
    return 0
