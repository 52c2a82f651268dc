"""What the variable and the marker ask for. A mistake in either is a warning, never an error."""

from __future__ import annotations

import os

from deform_compat.process.failures import warn
from deform_compat.settings import marker
from deform_compat.settings.words import Words

VARIABLE = "DEFORM_COMPAT"
complaints: list[str] = []  # The warnings that have been given.


def asked_for(marker_path: str | None, variable: str | None = None) -> Words | None:
    """What the variable says, or else the marker. It is None if neither says on or off."""
    words = from_variable(variable)
    if words is None:
        words = from_marker(marker_path)
    return words


def from_variable(text: str | None = None) -> Words | None:
    """``text`` is a value that the variable had earlier. Without it, the variable is read."""
    if text is None:
        text = os.environ.get(VARIABLE, "")
    return _parse(text, source=VARIABLE)


def from_marker(path: str | None) -> Words | None:
    if path is None or not os.path.exists(path):
        return None
    try:
        text = marker.read(path)
    except ValueError as fault:
        _warn_once(f"ignoring {path}: {fault}. Run `deform-compat enable` or `disable` to mend it.")
        return None
    return _parse(text, source=path)


def _parse(text: str, source: str) -> Words | None:
    words = Words(text)
    if words.complaint:
        _warn_once(f"in {source}, {words.complaint}")
    return None if words.is_silent else words


def _warn_once(message: str) -> None:
    """Each ``patch()`` reads the settings again, and a venv runs every ``.pth`` file twice."""
    if message not in complaints:
        complaints.append(message)
        warn(message)
