"""Stands in for an extension that a project compiles as it is imported, if that build fails.

What is hooked: ``torch.utils.cpp_extension.load`` is replaced by a wrapper, which still builds.
When: ``patch(extensions=True)`` calls ``arm``. The wrapper goes in once that module has loaded.
The undo: the function that ``arm`` returns puts torch's own back. A project that has imported the
wrapper by name keeps it, but with ``extensions`` off the wrapper changes nothing.
"""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib.util import spec_from_file_location
from types import ModuleType

from deform_compat.names import COMMON
from deform_compat.process.failures import one_line, warn
from deform_compat.process.import_hook import when_imported
from deform_compat.process.modules import SUPPLIED, loaded, restore
from deform_compat.settings import state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Union

    Path = Union[str, os.PathLike[str]]
    Sources = Union[Path, Iterable[Path]]

_BUILDER = "torch.utils.cpp_extension"
# With no GPU to ask for its architecture, torch raises an IndexError.
_BUILD_ERRORS = (ImportError, OSError, RuntimeError, IndexError)


def arm() -> Callable[[], None]:
    """Returns the undo."""
    undo = ExitStack()
    undo.callback(when_imported(_BUILDER, lambda: _wrap_load(sys.modules[_BUILDER], undo)))
    return undo.close


def _wrap_load(builder: ModuleType, undo: ExitStack) -> None:
    real = builder.load

    @functools.wraps(real)
    def load(name: str, sources: "Sources", *arguments: object, **keywords: object) -> object:
        try:
            return real(name, sources, *arguments, **keywords)
        except _BUILD_ERRORS as error:
            if not state.settings.extensions or not _can_stand_in(_names_bound_in(sources)):
                raise
            warn(f"{name} failed to build ({one_line(error)}), so a stand-in takes its place.")
        state.findings[name] = {"supplied in place of its build"}
        return loaded(spec_from_file_location(name, os.path.join(SUPPLIED, COMMON)))

    vars(builder)["load"] = load
    undo.callback(restore, builder, "load", load, real)


def _names_bound_in(sources: "Sources") -> set[str]:
    """The names that the C++ gives to Python, with pybind11's ``m.def("name", ...)``."""
    paths = [sources] if isinstance(sources, (str, os.PathLike)) else sources
    names = set()
    for path in paths:
        if os.path.isfile(path):
            with open(path, encoding="utf-8", errors="replace") as file:
                names.update(re.findall(r'\.def\(\s*"(\w+)"', file.read()))
    return names


def _can_stand_in(bound: set[str]) -> bool:
    """Whether the build binds something, and we have all that it binds."""
    if not any("deform" in name or "dcn" in name for name in bound):
        return False  # An unrelated build is spared the import of our operators.
    from deform_compat.extensions.entry_points import catalogue

    return bound <= {name for table in catalogue.DEFORMABLE for name in table}
