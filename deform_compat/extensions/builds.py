"""Stands in for an extension that a project compiles as it is imported, if that build fails.

What is hooked: ``torch.utils.cpp_extension.load`` is replaced by a wrapper, which still builds.
When: ``patch(extensions=True)`` calls ``arm``. The wrapper goes in once that module has loaded, and
so do those of installs/.
The undo: the function that ``arm`` returns puts torch's own back. A project that has imported the
wrapper by name keeps it, but with ``extensions`` off the wrapper changes nothing.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType

from deform_compat.extensions import unlisted
from deform_compat.names import PIP_BUILDER
from deform_compat.process import importers
from deform_compat.process.failures import one_line, warn
from deform_compat.process.import_hook import when_imported
from deform_compat.process.modules import loaded, restore
from deform_compat.settings import state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Union

    File = Union[str, os.PathLike[str]]
    Sources = Union[File, Iterable[File]]

_BUILDER = "torch.utils.cpp_extension"
# With no GPU to ask for its architecture, torch raises an IndexError.
_BUILD_ERRORS = (ImportError, OSError, RuntimeError, IndexError)


def arm() -> Callable[[], None]:
    """Returns the undo."""
    undo = ExitStack()

    def wrap_the_builder() -> None:
        from deform_compat.extensions.installs import setup_script

        _wrap_load(sys.modules[_BUILDER], undo)
        setup_script.wrap(sys.modules[_BUILDER], undo)

    def listen_to_pips_builds() -> None:
        from deform_compat.extensions.installs import notices

        notices.collect(undo)

    undo.callback(when_imported(_BUILDER, wrap_the_builder))
    undo.callback(when_imported(PIP_BUILDER, listen_to_pips_builds))
    return undo.close


def _wrap_load(builder: ModuleType, undo: ExitStack) -> None:
    real = builder.load

    @functools.wraps(real)
    def load(name: str, sources: "Sources", *arguments: object, **keywords: object) -> object:
        try:
            return real(name, sources, *arguments, **keywords)
        except _BUILD_ERRORS as error:
            # Any other kind of build is loaded for its ``torch.ops``, and gives no module.
            is_wanted = state.settings.extensions and keywords.get("is_python_module", True)
            spec = _stand_in(name, sources, type(error)) if is_wanted else None
            if spec is None:
                raise
            why = one_line(error)
        warn(f"{name} failed to build ({why}), so a stand-in takes its place.")
        state.findings[name] = {f"supplied, since its build failed ({why})"}
        return loaded(spec)

    vars(builder)["load"] = load
    undo.callback(restore, builder, "load", load, real)


def _stand_in(name: str, sources: "Sources", failure: "type[Exception]") -> "ModuleSpec | None":
    from pathlib import Path

    from deform_compat.extensions import rule
    from deform_compat.extensions.sources.bindings import bound_in

    caller = importers.nearest()
    if caller is None:
        return None
    files = [sources] if isinstance(sources, (str, os.PathLike)) else sources
    found = rule.Found(bound_in(Path(file) for file in files), rule.project_of(caller))
    return unlisted.spec_if_allowed(name, found, failure)
