"""Puts a wrapper in the place of each name in the table."""

from __future__ import annotations

import functools
import pkgutil
from contextlib import ExitStack
from typing import NamedTuple

from deform_compat.cuda_as import compilers
from deform_compat.cuda_as.table import ROWS, Row
from deform_compat.cuda_as.wrappers import Original, Wrapper, class_around
from deform_compat.process.import_hook import when_imported
from deform_compat.process.modules import restore_in_class


class _Replacement(NamedTuple):
    wrapper: Wrapper
    public: object  # What the program sees: the wrapper itself, or a class around it.


def wrap_all(name: str, undo: ExitStack) -> None:
    """``name`` is the setting's value."""
    replacements = [_wrap(row, undo) for row in ROWS]

    def prepare_dynamo() -> None:
        for wrapper, public in filter(None, replacements):
            compilers.introduce_to_dynamo(wrapper, public)
        compilers.keep_cache_apart(name, undo)

    undo.callback(when_imported("torch._dynamo", prepare_dynamo))


def _wrap(row: Row, undo: ExitStack) -> _Replacement | None:
    """It gives None if this release of torch has no such name."""
    owner_path, _, attribute = row.path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(owner_path)
        original = getattr(owner, attribute)
    except (ImportError, AttributeError):
        return None
    replacement = _replacement_for(row, original)
    wrapper, public = replacement
    wrapper.redirect = row.redirect
    undo.callback(setattr, wrapper, "redirect", None)
    undo.callback(restore_in_class, owner, attribute, public, vars(owner).get(attribute))
    setattr(owner, attribute, public)
    return replacement


@functools.cache  # A wrapper that the program has kept is used again when the setting is next on.
def _replacement_for(row: Row, original: Original) -> _Replacement:
    wrapper = Wrapper(row.path, original, row.least_caller)
    if isinstance(original, type):
        return _Replacement(wrapper, class_around(wrapper, row.is_instance))
    compilers.introduce_to_torchscript(wrapper)
    return _Replacement(wrapper, wrapper)
