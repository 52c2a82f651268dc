"""Stands in for ``deform_compat.pth``, then makes way for the real sitecustomize."""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    package_parent = os.path.dirname(os.path.dirname(os.path.dirname(_FOLDER)))
    sys.path.insert(0, package_parent)
    try:
        from deform_compat.dormant import start
    finally:
        sys.path.remove(package_parent)
    start()


def _hand_over() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if sys.hexversion >= 0x03090000:  # the script may start any other Python
        _start()
    _hand_over()
