"""Tells from a module's source, before it loads, whether it may hold a copy of attention.

Only such a module gets a watched loader. All others load as they would without us.
"""

from __future__ import annotations

from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

from deform_compat.names import ATTENTION_COPIES
from deform_compat.process.importers import is_never_touched

# A method is listed as "Class.method", and only the name of its class is sure to be in the source.
_KNOWN_NAMES = {name.partition(".")[0].encode() for name in ATTENTION_COPIES}
_COMMON_PART = b"eform"  # Each known name contains it, so one search rules out almost every file.

_flags: dict[str, bool] = {}  # For each module that was read, whether it has a known name.


class SourceReader:
    """A finder that finds nothing. It reads each module that is about to be imported."""

    def find_spec(self, name: str, path: Sequence[str] | None) -> None:
        if not is_never_touched(name):
            _flags[name] = has_a_known_name(PathFinder.find_spec(name, path))


def is_flagged(module_name: str) -> bool:
    """Whether the reader found a known name in this module."""
    return _flags.get(module_name, False)


def has_a_known_name(spec: ModuleSpec | None) -> bool:
    if spec is None or not spec.origin or not spec.origin.endswith(".py"):
        return False
    try:
        with open(spec.origin, "rb", buffering=0) as file:
            source = file.read()
    except OSError:
        return False
    if _COMMON_PART not in source:
        return False
    return any(name in source for name in _KNOWN_NAMES)
