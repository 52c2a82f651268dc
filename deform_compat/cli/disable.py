"""Undo `enable`."""

import argparse
import os
import sys

from deform_compat.settings import environment, marker
from deform_compat.settings.words import as_text


def run(arguments: argparse.Namespace) -> int:
    path = marker.find()
    if path is None or not os.path.lexists(path):
        print("The patch was not enabled in this environment.")
    else:
        try:
            os.remove(path)
        except OSError as error:
            return cannot("remove", path, error, "0")
        print(f"The patch is off for new processes: removed {path}")
    mention_override("0")
    return 0


def cannot(action: str, path: str, error: OSError, settings: str) -> int:
    advice = f"Set DEFORM_COMPAT={settings} instead, or ask the environment's owner."
    print(f"deform-compat: cannot {action} {path} ({error.strerror}). {advice}", file=sys.stderr)
    return 1


def mention_override(stored: str) -> None:
    words = environment.from_variable()
    if words is not None and as_text(words.settings) != stored:
        print(f"But DEFORM_COMPAT={as_text(words.settings)} is set here, and overrides that.")
