"""Supplies an extension that no table lists, under rule.py.

What is hooked: each import that finds nothing. So is the loader of a compiled library whose name
ends as an extension's does: it may fail to load, or be a real build for real_builds.py.
When: finder.py asks, while ``extensions`` is on. No file is read for an import that succeeds.
The undo: it is finder.py's.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from types import ModuleType

from deform_compat.names import COMMON, EXTENSION_ENDINGS
from deform_compat.process import importers
from deform_compat.process.failures import one_line, warn
from deform_compat.process.modules import SUPPLIED, globals_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from deform_compat.extensions.rule import Found
    from deform_compat.extensions.sources.bindings import Bindings


class LastResort:
    """What process/import_hook.py asks about an import that has found nothing."""

    def find_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        found = sources_of(name, path)
        return None if found is None else spec_if_allowed(name, found, ModuleNotFoundError)

    def invalidate_caches(self) -> None:
        search = sys.modules.get("deform_compat.extensions.sources.search")
        if search is not None:
            search.modules_below.cache_clear()


def sources_of(name: str, path: Sequence[str] | None) -> Found | None:
    """Programs try many imports that fail, so nearly all must leave here before a file is read."""
    importer = importers.nearest()
    if importer is None or importers.is_never_touched(name):
        return None
    if "." not in name and not importers.seems_to_want_an_extension(importer, name):
        return None
    try:
        from deform_compat.extensions import rule

        return rule.find(name, path, importer)
    except Exception as error:  # The program must get its own error, which it may be ready for.
        warn(f"could not look for the sources of {name}: {one_line(error)}")
        return None


def is_a_candidate(name: str, file: object) -> bool:
    """Whether it is a compiled library that is named as torch's extensions are."""
    is_compiled = isinstance(file, str) and file.endswith(tuple(EXTENSION_SUFFIXES))
    return is_compiled and has_a_usual_name(name)


def has_a_usual_name(name: str) -> bool:
    return name.endswith(EXTENSION_ENDINGS) and not importers.is_never_touched(name)


def spec_for_a_broken_library(real: ModuleSpec, path: Sequence[str] | None) -> ModuleSpec | None:
    """An installed package seldom has its sources, but its library holds the names too."""
    from pathlib import Path

    from deform_compat.extensions.rule import Found
    from deform_compat.extensions.sources import bindings, search

    found = sources_of(real.name, path)
    if found is None:
        library = Path(str(real.origin))
        package = real.name.rpartition(".")[0]
        project = search.project_around(library.parent, package)
        found = Found(bindings.bound_in_library(library), project)
        if not found.bindings.is_deformable():
            return None
    return spec_if_allowed(real.name, found, ImportError)


def guard_if_deformable(library: ModuleType, undo: ExitStack) -> None:
    """A library that has loaded shows what it binds, so its sources are not needed."""
    from deform_compat.extensions import real_builds
    from deform_compat.extensions.sources.bindings import Bindings

    bindings = Bindings(dict.fromkeys(globals_of(library), ""))

    def load_ours() -> dict[str, real_builds.Function]:
        from deform_compat.extensions.entry_points import catalogue, exposing

        return exposing.exposed(library.__name__, *catalogue.tables_for(bindings))

    if bindings.is_deformable():
        real_builds.guard(library, load_ours, undo)


def spec_with(name: str, bindings: Bindings | None) -> ModuleSpec:
    """The spec of a stand-in that has those names. supplied/common.py reads them from it."""
    spec = spec_from_file_location(name, os.path.join(SUPPLIED, COMMON))
    assert spec is not None
    spec.loader_state = bindings
    return spec


def spec_if_allowed(name: str, found: Found, failure: type[Exception]) -> ModuleSpec | None:
    from deform_compat.extensions import rule

    return spec_with(name, found.bindings) if rule.allows(name, found, failure) else None
