"""Tells of a failure without causing one."""

from __future__ import annotations

import sys


def import_failure(module_name: str) -> str | None:
    """Imports a module, and says why if that fails."""
    try:
        __import__(module_name)
    except Exception as error:
        return one_line(error)
    return None


def one_line(error: BaseException) -> str:
    """The error's type, and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def warn(message: str) -> None:
    """A warning that cannot break the start-up or an import, even under ``-W error``."""
    import warnings

    try:
        warnings.warn(f"deform_compat: {message}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:
        print(f"RuntimeWarning: {warning}", file=sys.stderr)
