"""The distribution that the supplied ``DCNv3`` belongs to: InternImage reads its version.

An installed distribution of that name always wins.
"""

from __future__ import annotations

import sys
from importlib import metadata
from pathlib import Path
from typing import Any

_NAME, _VERSION = "DCNv3", "1.1"
_KEY = _NAME.lower()


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        text = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {_VERSION}\n"
        return text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / str(path)


def distributions(context: metadata.DistributionFinder.Context) -> list[metadata.Distribution]:
    """For ``importlib.metadata``."""
    installed = list(metadata.MetadataPathFinder().find_distributions(context))
    return [] if installed else [_Distribution()]


def announce() -> None:
    """Makes ``pkg_resources`` answer to the name, without changing its listings or ``sys.path``."""
    pkg_resources = sys.modules["pkg_resources"]
    entry = pkg_resources.Distribution(project_name=_NAME, version=_VERSION)
    pkg_resources.working_set.by_key.setdefault(_KEY, entry)


def withdraw() -> None:
    known = getattr(getattr(sys.modules["pkg_resources"], "working_set", None), "by_key", {})
    if _KEY in known and known[_KEY].location is None:
        del known[_KEY]
