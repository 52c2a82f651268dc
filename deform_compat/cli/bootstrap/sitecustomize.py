"""Stands in for ``deform_compat.pth``, then makes way for the real sitecustomize.

Every Python that the script starts runs this file, whatever its version and its packages.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    """Imports the package from where this file lies, which need not be on the search path."""
    package = os.path.dirname(os.path.dirname(_FOLDER))
    package_parent = os.path.dirname(package)
    sys.path.insert(0, package_parent)
    try:
        from deform_compat.dormant import start
    finally:
        sys.path.remove(package_parent)
    start()


def _hand_over() -> None:
    """Imports the sitecustomize that this one hides, if there is one."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        # The import that is running this file fails unless some module has the name afterwards.
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":  # Imported under its name in the package, it must do nothing.
    if sys.version_info >= (3, 9):  # noqa: UP036 - the script may start an older Python
        _start()
    _hand_over()
