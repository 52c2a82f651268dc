"""Lists and reads a project's files, within bounds. A project may keep its data beside its code."""

from __future__ import annotations

import os
from collections import deque
from pathlib import Path

MOST_ENTRIES = 20_000  # One search looks at this many files and folders in all.
MOST_ENTRIES_IN_A_FOLDER = 1_000  # A folder with more holds data, so the rest are passed over.
MOST_SOURCES = 2_000
MOST_BYTES = 1 << 20  # This much of each source is read.
MOST_BYTES_OF_A_LIBRARY = 128 << 20  # Some libraries of CUDA kernels have a gigabyte.

_SUFFIXES = (".cpp", ".cc", ".cxx", ".cu", ".pyx", ".h", ".hpp", ".cuh")
_NEVER_ENTERED = ("__pycache__", "build", "node_modules", "site-packages", "dist-packages")


def sources_in(folder: Path) -> list[Path]:
    """The C++, CUDA and Cython files in and below a folder, the shallowest first."""
    found = []
    pending = deque([str(folder)])
    seen = 0
    while pending and seen < MOST_ENTRIES:
        entries = _entries_of(pending.popleft())
        seen += len(entries)
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _NEVER_ENTERED:
                continue
            if entry.is_dir(follow_symlinks=False):  # A link may lead to a data set, or in a ring.
                pending.append(entry.path)
            elif entry.name.endswith(_SUFFIXES):
                found.append(Path(entry.path))
    return found[:MOST_SOURCES]


def text_of(file: Path) -> str:
    """It is empty for a file that cannot be read. Only names in ASCII are ever looked for."""
    if not os.path.isfile(file):  # To open a pipe would be to wait for ever.
        return ""
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as stream:
            # Visual Studio may save UTF-16, in which a zero follows each letter of ASCII.
            return stream.read(MOST_BYTES).replace("\0", "")
    except OSError:
        return ""


def _entries_of(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            entries = [entry for _, entry in zip(range(MOST_ENTRIES_IN_A_FOLDER), listing)]
    except OSError:
        return []
    return sorted(entries, key=lambda entry: entry.name)
