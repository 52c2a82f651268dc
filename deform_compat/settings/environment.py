"""What the variable and the marker ask for."""

import os

from deform_compat.process.import_hook import warn
from deform_compat.settings import marker
from deform_compat.settings.words import Words

VARIABLE = "DEFORM_COMPAT"
complaints: "list[str]" = []  # each is given once, though a venv runs every .pth file twice


def asked_for(marker_path: "str | None", variable: "str | None" = None) -> "Words | None":
    """What the variable says, or else the marker. None if neither says on or off."""
    return from_variable(variable) or from_marker(marker_path)


def from_variable(text: "str | None" = None) -> "Words | None":
    return _understood(os.environ.get(VARIABLE, "") if text is None else text, VARIABLE)


def from_marker(path: "str | None") -> "Words | None":
    if path is None or not os.path.exists(path):
        return None
    try:
        return _understood(marker.read(path), path)
    except ValueError as fault:
        _warn_once(f"ignoring {path}: {fault}. Run `deform-compat enable` or `disable` to mend it.")
        return None


def _understood(text: str, source: str) -> "Words | None":
    words = Words(text)
    if words.complaint:
        _warn_once(f"in {source}, {words.complaint}")
    return None if words.is_silent else words


def _warn_once(message: str) -> None:
    if message not in complaints:
        complaints.append(message)
        warn(message)
