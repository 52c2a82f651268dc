"""Undo `enable`."""

import argparse
import os

from deform_compat.cli import switching
from deform_compat.settings import marker


def run(arguments: argparse.Namespace) -> int:
    path = marker.find()
    if path is None or not os.path.lexists(path):
        print("The patch was not enabled in this environment.")
    else:
        try:
            os.remove(path)
        except OSError as error:
            switching.print_marker_error("remove", path, error, switching.OFF)
            return 1
        print(f"The patch is off for new processes: removed {path}")
    switching.mention_overriding_variable(switching.OFF)
    return 0
