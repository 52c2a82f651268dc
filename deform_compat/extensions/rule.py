"""Decides whether an extension is supplied, from the names that its sources bind.

An extension is *known* if it binds a deformable function, and we have some of what it binds. Any
other extension of a project that has a known one is a *sibling*. We supply both kinds, and a
function that we lack raises when it is called.

A project that catches the failure has a way of its own, which our module would switch off. It gets
only a known extension, and only if we have every function of it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from deform_compat.extensions.sources import python_files, search
from deform_compat.extensions.sources.bindings import Bindings
from deform_compat.process import importers
from deform_compat.settings import state


class Found(NamedTuple):
    """An extension's sources, in their project."""

    bindings: Bindings
    project: Path


def find(name: str, path: Sequence[str] | None, importer: FrameType) -> Found | None:
    """The sources of a module whose import has failed. ``path`` has the folders of its package."""
    package = name.rpartition(".")[0]
    if not package:
        return _find_at_the_top(name, importer)
    for entry in path or ():
        folder = Path(entry).resolve()
        project = search.project_around(Path(entry).absolute(), package)
        bindings = search.bindings_of(name, search.modules_below(folder), folder, importer)
        # A few projects keep the sources beside the package.
        if bindings is None and importers.seems_to_want_an_extension(importer, name):
            bindings = search.bindings_of(
                name, search.modules_for(folder, project), folder, importer
            )
        if bindings is not None:
            return Found(bindings, project)
    return None


def _find_at_the_top(name: str, importer: FrameType) -> Found | None:
    """It has no package to search, so an install's folder or the importer's project must do."""
    installed = [Path(entry or ".", name + search.INSTALLED) for entry in map(str, sys.path)]
    for project in [*filter(os.path.isdir, installed), project_of(importer)]:
        sources = search.modules_below(project)
        bindings = search.bindings_of(name, sources, _folder_of(importer), importer)
        if bindings is not None:
            return Found(bindings, project)
    return None


def project_of(frame: FrameType) -> Path:
    return search.project_around(_folder_of(frame), frame.f_globals.get("__package__") or "")


def allows(name: str, found: Found, failure: type[Exception]) -> bool:
    """Whether we supply it, where the program would otherwise get that error."""
    known = is_known(found.bindings)
    if not found.bindings.functions or not (known or _is_a_sibling(found)):
        return False
    missing = missing_from(found.bindings)
    if known and not missing:
        return True
    place = python_files.place_that_copes(failure, found.project)
    if place is None:
        return True
    lack = f", and we lack {', '.join(missing)}" if missing else ""
    state.findings[name] = {f"left: the project copes without it ({place}){lack}"}
    return False


def _is_a_sibling(found: Found) -> bool:
    # An install leaves out only those, and their clone may be gone.
    was_left_out = any(file.parent.name.endswith(search.INSTALLED) for file in found.bindings.files)
    return was_left_out or has_a_known_extension(found.project)


def is_known(bindings: Bindings) -> bool:
    return bindings.is_deformable() and len(missing_from(bindings)) < len(bindings.functions)


def has_a_known_extension(project: Path) -> bool:
    return any(is_known(source.bindings()) for source in search.modules_below(project))


def missing_from(bindings: Bindings) -> list[str]:
    # This imports torch, which an unrelated project is spared.
    from deform_compat.extensions.entry_points import catalogue

    return catalogue.missing_from(bindings)


def described(bindings: Bindings) -> str:
    """Where its names come from, and which of them we lack."""
    origin = ", ".join(str(file) for file in bindings.files) or "the names in its library"
    missing = missing_from(bindings)
    lack = f"without {', '.join(missing)}" if missing else "with all its functions"
    return f"from {origin}, {lack}"


def status(project: Path) -> Iterator[str]:
    """One line for each extension of a project, for ``info``."""
    if not has_a_known_extension(project):
        yield f"By their sources: none, since no source below {project} binds a function of ours"
        return
    for source in search.modules_below(project):
        bindings = source.bindings()
        if bindings.functions:
            kind = "a deformable extension" if is_known(bindings) else "a sibling"
            yield f"By its sources, if it is not built: {kind} {described(bindings)}"


def _folder_of(frame: FrameType) -> Path:
    """A notebook has no file, and imports from the current folder."""
    file = frame.f_globals.get("__file__")
    return Path(file).absolute().parent if isinstance(file, str) else Path.cwd()
