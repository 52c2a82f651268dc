"""Finds the sources of a module that an import did not find.

Few sources name their module, since most leave that to the build. So a source belongs to a module
on the first of these grounds that holds. Where two fit equally well, neither is taken.

1. The source has the module's name: ``nms_cpu.cpp`` for ``nms_cpu``.
2. It binds a deformable function that the importing file takes from the module. Other names, such
   as ``forward``, say less: the source must bind them all, and the module must be in a package and
   be named like an extension.
3. The importing file takes nothing, and the module's name is one that builds give to such a source:
   ``_C`` or ``_ext`` for ``vision.cpp``, and ``iou3d_nms_cuda`` for ``iou3d_nms_api.cpp``.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from deform_compat.extensions.sources import python_files, tree
from deform_compat.extensions.sources.bindings import Bindings, bound_in, module_defined_by
from deform_compat.names import EXTENSION_ENDINGS, any_is_deformable

INSTALLED = ".sources"  # An install puts a folder with this ending where it has left a library out.
_NAMED_BY_THE_BUILD = "TORCH_EXTENSION_NAME"


class Source(NamedTuple):
    """A file that defines a module."""

    file: Path
    module: str  # The name that it gives to its module.

    def bindings(self) -> Bindings:
        """The only module in a folder may leave some of its ``m.def`` lines to other files."""
        folder = self.file.parent
        is_alone = len(modules_below(folder)) == 1 and self.file.suffix != ".pyx"
        others = tree.sources_in(folder) if is_alone else []
        return bound_in(dict.fromkeys([self.file, *others]))


@functools.cache  # A program may try the same import at every step.
def modules_below(folder: Path) -> tuple[Source, ...]:
    if folder.name.endswith("-packages"):  # The folder of all installed packages is no project.
        return ()
    found = []
    for file in tree.sources_in(folder):
        module = module_defined_by(file)
        if module is not None:
            found.append(Source(file, module))
    return tuple(found)


def project_around(folder: Path, package: str) -> Path:
    """The outermost package, or the folder with its ``setup.py``, as in ``clone/src/package``.

    ``folder`` is that of ``package``, whose name is empty for a script or a top-level module.
    """
    for _ in range(package.count(".")):
        folder = folder.parent
    folder = folder.resolve()
    if not package:
        return folder
    above = folder.parent.parent if folder.parent.name == "src" else folder.parent
    homes = [home for home in (folder.parent, above) if os.path.isfile(home / "setup.py")]
    return homes[0] if homes else folder


def modules_for(package: Path, project: Path) -> list[Source]:
    """The project's sources that lie in no other package, and so may be built into this one."""

    def is_anothers(folder: Path) -> bool:
        is_a_package = project in folder.parents and os.path.isfile(folder / "__init__.py")
        return is_a_package and folder not in (package, *package.parents)

    return [
        source
        for source in modules_below(project)
        if not any(map(is_anothers, source.file.parents))
    ]


def bindings_of(
    module_name: str, sources: Sequence[Source], near: Path, importer: FrameType
) -> Bindings | None:
    """What the module's source binds, if it is among these. The one nearest to a folder wins."""
    name = module_name.rpartition(".")[2]
    unnamed = [source for source in sources if source.module == _NAMED_BY_THE_BUILD]
    fitting = [source for source in sources if source.module == name]
    fitting += [source for source in unnamed if source.file.stem == name]
    if unnamed and not fitting:
        used = python_files.functions_used(importer, module_name)
        if used:
            fitting = [source for source in unnamed if _binds(source, used, module_name)]
        else:
            fitting = [source for source in unnamed if _may_be_built_from(name, source.file.stem)]
    nearest = _nearest(fitting, near)
    return None if nearest is None else nearest.bindings()


def _binds(source: Source, used: set[str], module_name: str) -> bool:
    shared = used & source.bindings().functions.keys()
    if any_is_deformable(shared):
        return True
    return shared == used and "." in module_name and module_name.endswith(EXTENSION_ENDINGS)


def _may_be_built_from(name: str, stem: str) -> bool:
    if not name.endswith(EXTENSION_ENDINGS) or stem.endswith(EXTENSION_ENDINGS):
        return False  # A source such as ``nms_cpu.cpp`` belongs to the module of its own name.
    subject = name.rpartition("_")[0]  # It is empty for ``_C`` and ``_ext``.
    return stem.startswith(subject)


def _nearest(sources: Sequence[Source], folder: Path) -> Source | None:
    def distance(source: Source) -> int:
        return len(Path(os.path.relpath(source.file, folder)).parts)

    ranked = sorted(sources, key=distance)
    is_a_tie = len(ranked) > 1 and distance(ranked[0]) == distance(ranked[1])
    return None if not ranked or is_a_tie else ranked[0]
