"""The distribution that the supplied ``DCNv3`` belongs to. InternImage reads its version.

What is hooked: ``importlib.metadata`` asks our import finder, which calls ``distributions``.
``pkg_resources`` asks no finder, so ``announce`` adds an entry to its working set.
When: while ``extensions`` is on, and only if no distribution of that name is installed.
The undo: the finder stops answering, and calls ``withdraw`` unless ``DCNv3`` has been imported.
"""

from __future__ import annotations

import sys
from importlib import metadata
from os import PathLike
from pathlib import Path

_NAME = "DCNv3"
_VERSION = "1.1"
_KEY = _NAME.lower()  # pkg_resources files a distribution under this.


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        if filename != "METADATA":
            return None
        return f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {_VERSION}\n"

    def locate_file(self, path: str | PathLike[str]) -> Path:
        return Path(__file__).parent / str(path)


def distributions(context: metadata.DistributionFinder.Context) -> list[metadata.Distribution]:
    installed = list(metadata.MetadataPathFinder().find_distributions(context))
    return [] if installed else [_Distribution()]


def announce() -> None:
    """Makes ``pkg_resources`` answer to the name, without changing its listings or ``sys.path``."""
    pkg_resources = sys.modules["pkg_resources"]
    entry = pkg_resources.Distribution(project_name=_NAME, version=_VERSION)
    pkg_resources.working_set.by_key.setdefault(_KEY, entry)


def withdraw() -> None:
    working_set = getattr(sys.modules["pkg_resources"], "working_set", None)  # It may be a stub.
    known = getattr(working_set, "by_key", {})
    if _KEY in known and known[_KEY].location is None:  # An installed one has a location.
        del known[_KEY]
