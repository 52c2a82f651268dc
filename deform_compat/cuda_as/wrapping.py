"""Puts a wrapper in the place of each name in the table."""

from __future__ import annotations

import functools
import pkgutil
from contextlib import ExitStack

from deform_compat.cuda_as import compilers
from deform_compat.cuda_as.table import ROWS, Row
from deform_compat.cuda_as.wrappers import Original, Wrapper
from deform_compat.process.import_hook import Undo, when_imported
from deform_compat.process.modules import restore_in_class


def wrap_all(name: str) -> Undo:
    """``name`` is the setting's value. The undo may be called twice."""
    with ExitStack() as so_far:  # A failure half way undoes the rows before it.
        wrappers = [_wrap(row, so_far) for row in ROWS]
        undo = so_far.pop_all()

    def prepare_dynamo() -> None:
        for wrapper in wrappers:
            if wrapper is not None:
                compilers.introduce_to_dynamo(wrapper)
        compilers.keep_cache_apart(name, undo)

    undo.callback(when_imported("torch._dynamo", prepare_dynamo))
    return undo.close


def _wrap(row: Row, undo: ExitStack) -> Wrapper | None:
    """It gives None if this release of torch has no such name."""
    owner_path, _, attribute = row.path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(owner_path)
        original = getattr(owner, attribute)
    except (ImportError, AttributeError):
        return None
    wrapper = _wrapper_for(row, original)
    wrapper.redirect = row.redirect
    undo.callback(setattr, wrapper, "redirect", None)
    undo.callback(restore_in_class, owner, attribute, wrapper.public, vars(owner).get(attribute))
    setattr(owner, attribute, wrapper.public)
    return wrapper


@functools.cache  # A wrapper that the program has kept is used again when the setting is next on.
def _wrapper_for(row: Row, original: Original) -> Wrapper:
    wrapper = Wrapper(row.path, original, row.least_caller, row.is_instance)
    compilers.introduce_to_torchscript(wrapper)
    return wrapper
