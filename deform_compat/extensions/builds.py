"""Stands in for an extension that a project compiles as it is imported, if that build fails."""

import functools
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import spec_from_file_location
from typing import Any

from deform_compat.names import COMMON
from deform_compat.process.import_hook import one_line, warn, when_imported
from deform_compat.process.modules import SUPPLIED, loaded, restore
from deform_compat.settings import state

_BUILDER = "torch.utils.cpp_extension"


def arm() -> Callable[[], None]:
    undo = ExitStack()

    def wrap() -> None:
        builder: Any = sys.modules[_BUILDER]
        real = builder.load

        @functools.wraps(real)
        def load(name: str, sources: Any, *arguments: Any, **keywords: Any) -> Any:
            try:
                return real(name, sources, *arguments, **keywords)
            except (ImportError, OSError, RuntimeError, IndexError) as error:
                if not (state.settings.extensions and _is_known(sources)):
                    raise
                warn(f"{name} failed to build ({one_line(error)}), so a stand-in takes its place.")
            return _stand_in(name)

        builder.load = load
        undo.callback(restore, builder, "load", load, real)

    undo.callback(when_imported(_BUILDER, wrap))
    return undo.close


def _is_known(sources: Any) -> bool:
    """Whether we have every function that they bind."""
    bound = set()
    for path in [sources] if isinstance(sources, (str, os.PathLike)) else sources:
        if os.path.isfile(path):
            with open(path, encoding="utf-8", errors="replace") as file:
                bound.update(re.findall(r'\.def\(\s*"(\w+)"', file.read()))
    if not any("deform" in name or "dcn" in name for name in bound):
        return False
    from deform_compat.extensions.common import ROWS

    return bound <= ROWS.keys()


def _stand_in(name: str) -> Any:
    state.findings[name] = {"supplied in place of its build"}
    return loaded(spec_from_file_location(name, os.path.join(SUPPLIED, COMMON)))
