"""Prints a message while the process ends, when stderr may be gone."""

import contextlib
import sys
from collections.abc import Sequence


def say(headline: str, details: Sequence[str]) -> None:
    """Writes the whole message at once, so that other ranks' messages do not cut into it."""
    message = "\n  ".join([headline, *details]) + "\n"
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr is None or closed.
        sys.stderr.write(message)
        sys.stderr.flush()
