"""Changes a function inside its decorators. The result is a copy, and the original stays as it is.

A decorator is seen only if its wrapper has ``__wrapped__``, as ``functools.wraps`` gives it.
"""

from __future__ import annotations

from collections.abc import Callable
from types import CellType, FunctionType

from deform_compat.process.modules import copy_of, wrapped_by


def with_innermost(
    function: FunctionType, change: Callable[[FunctionType], FunctionType]
) -> FunctionType:
    """The same decorators, around what ``change`` makes of the function inside them."""
    inner = wrapped_by(function)
    if inner is None:
        return change(function)
    return _rewrapped(function, with_innermost(inner, change))


def without(decorator: Callable[[FunctionType], object], function: FunctionType) -> FunctionType:
    """The function with all of its decorators but this one."""
    inner = wrapped_by(function)
    if inner is None:
        return function
    inner = without(decorator, inner)
    # All the wrappers that one decorator makes share their code.
    code_of_its_wrappers = getattr(decorator(inner), "__code__", None)
    if function.__code__ is code_of_its_wrappers:
        return inner
    return _rewrapped(function, inner)


def _rewrapped(wrapper: FunctionType, new_inner: FunctionType) -> FunctionType:
    """A wrapper calls the function that its closure holds, so the copy gets another closure."""
    old_inner = wrapped_by(wrapper)
    closure = [
        CellType(new_inner) if _holds(cell, old_inner) else cell
        for cell in wrapper.__closure__ or ()
    ]
    copy = copy_of(wrapper, tuple(closure))
    vars(copy)["__wrapped__"] = new_inner
    return copy


def _holds(cell: CellType, function: object) -> bool:
    try:
        return cell.cell_contents is function
    except ValueError:  # The cell is empty.
        return False
