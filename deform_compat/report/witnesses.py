"""Lets a process tell its ancestors that a call has reached us.

``strict`` is content if the call came in a child, such as a DataLoader's worker or a rank. So a
strict process makes an empty file, its witness, and adds the path to a variable that its children
inherit. A process that gets a call removes all the files in that variable.
"""

from __future__ import annotations

import contextlib
import os

from deform_compat.report import program

_VARIABLE = "DEFORM_COMPAT_WITNESSES"

_own_path: str | None = None


def create() -> str:
    """Makes this process's witness, once, and returns its path."""
    global _own_path
    if _own_path is None:
        import tempfile  # It is slow to import, and only strict needs it.

        handle, _own_path = tempfile.mkstemp(prefix="deform_compat-")
        os.close(handle)
        os.environ[_VARIABLE] = os.pathsep.join([*_all_paths(), _own_path])
    return _own_path


def own_was_removed() -> bool:
    """A process that has no witness yet gets one now, so the answer is no."""
    return not os.path.exists(create())


def remove_all() -> None:
    """Removes this process's witness and those of its ancestors."""
    for path in _all_paths():
        _remove(path)


def clean_up() -> None:
    """Removes this process's witness as it ends. A forked child must leave its parent's alone."""
    if _own_path is not None and not program.is_forked():
        _remove(_own_path)


def _all_paths() -> list[str]:
    return [path for path in os.environ.get(_VARIABLE, "").split(os.pathsep) if path]


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):  # Another process may have removed it.
        os.remove(path)
