"""Puts a wrapper in the place of each name in the table."""

from __future__ import annotations

import functools
import pkgutil
from contextlib import ExitStack
from typing import NamedTuple

from deform_compat.cuda_as import compilers
from deform_compat.cuda_as.table import ROWS, Row
from deform_compat.cuda_as.wrappers import Original, Wrapper, class_around
from deform_compat.process.import_hook import Undo, when_imported
from deform_compat.process.modules import restore_in_class


class _Replacement(NamedTuple):
    wrapper: Wrapper
    public: object  # What the program sees: the wrapper itself, or a class around it.


def wrap_all(name: str) -> Undo:
    """``name`` is the setting's value. The undo may be called twice."""
    undo = ExitStack()
    replacements: list[_Replacement] = []

    def prepare_dynamo() -> None:
        for wrapper, public in replacements:
            compilers.introduce_to_dynamo(wrapper, public)
        compilers.keep_cache_apart(name, undo)

    try:
        replacements += filter(None, (_wrap(row, undo) for row in ROWS))
    except BaseException:
        undo.close()  # Half of the table would be worse than none.
        raise
    undo.callback(when_imported("torch._dynamo", prepare_dynamo))
    return undo.close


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
    public = class_around(wrapper, row.is_instance) if isinstance(original, type) else wrapper
    compilers.introduce_to_torchscript(wrapper, public)
    return _Replacement(wrapper, public)
