"""Changes a function inside its decorators, in a copy. The original stays as it is."""

from __future__ import annotations

from collections.abc import Callable
from types import CellType, FunctionType

from deform_compat.process.modules import copy_of, wrapped_by


def with_innermost(
    function: FunctionType, change: Callable[[FunctionType], FunctionType]
) -> FunctionType:
    inner = wrapped_by(function)
    return change(function) if inner is None else _around(function, with_innermost(inner, change))


def without(decorator: Callable[[FunctionType], object], function: FunctionType) -> FunctionType:
    inner = wrapped_by(function)
    if inner is None:
        return function
    inner = without(decorator, inner)
    is_that_one = function.__code__ is getattr(decorator(inner), "__code__", None)
    return inner if is_that_one else _around(function, inner)


def _around(wrapper: FunctionType, inner: FunctionType) -> FunctionType:
    """A wrapper calls what its closure holds."""
    old = wrapped_by(wrapper)
    cells = [CellType(inner) if _holds(one, old) else one for one in wrapper.__closure__ or ()]
    copy = copy_of(wrapper, tuple(cells))
    vars(copy)["__wrapped__"] = inner
    return copy


def _holds(cell: CellType, function: object) -> bool:
    try:
        return cell.cell_contents is function
    except ValueError:  # it is empty
        return False
