"""What the commands that switch the patch on and off share: ``run``, ``enable`` and ``disable``."""

import argparse
import sys

from deform_compat.settings import environment
from deform_compat.settings.words import Words, as_text

# The texts that ``as_text`` gives for the patch with no settings, and for no patch.
ON = "1"
OFF = "0"

SETTINGS_HELP = "as in DEFORM_COMPAT, such as fast or backend=portable,verify"


def parse_settings(text: str) -> str:
    """The settings in their shortest form. Unlike in the variable, a wrong word is an error."""
    words = Words(text)
    if words.objection:
        raise argparse.ArgumentTypeError(words.objection)
    return as_text(words.settings)


def print_error(message: str) -> None:
    print(f"deform-compat: {message}", file=sys.stderr)


def print_marker_error(action: str, path: str, error: OSError, settings: str) -> None:
    """For a marker that cannot be written or removed. The variable can do the same job."""
    advice = f"Set DEFORM_COMPAT={settings} instead, or ask the environment's owner."
    print_error(f"cannot {action} {path} ({error.strerror}). {advice}")


def mention_overriding_variable(stored_settings: str) -> None:
    words = environment.from_variable()
    if words is None:
        return
    settings = as_text(words.settings)
    if settings != stored_settings:
        print(f"But DEFORM_COMPAT={settings} is set here, and overrides that.")
