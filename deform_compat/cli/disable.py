"""Undo `enable`."""

from __future__ import annotations

import argparse
import os
import sys

from deform_compat.startup import environment, marker
from deform_compat.startup.words import spelled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    path = marker.find()
    if path is None or not os.path.lexists(path):
        print("The patch was not enabled in this environment.")
    else:
        try:
            os.remove(path)
        except OSError as error:
            print(
                f"deform-compat: cannot remove {path} ({error.strerror}). Set DEFORM_COMPAT=0 "
                f"instead, or ask the environment's owner.",
                file=sys.stderr,
            )
            return 1
        print(f"The patch is off for new processes: removed {path}")
    mention_override("0")
    return 0


def mention_override(stored: str) -> None:
    words = environment.from_variable()
    if words is not None and spelled(words.settings) != stored:
        print(f"But DEFORM_COMPAT={spelled(words.settings)} is set here, and overrides that.")
