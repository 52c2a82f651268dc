"""Finds a method's calls of a supplied extension by what they lead to, whatever their names.

mmdet 1.x binds RoIAlign as ``roi_align_cuda.forward``, and such a name alone says nothing.
"""

from __future__ import annotations

from types import FunctionType

from deform_compat.extensions import refusals
from deform_compat.extensions.entry_points.exposing import exposed_by
from deform_compat.extensions.entry_points.facts import Facts, Kind
from deform_compat.process import modules
from deform_compat.process.modules import Namespace
from deform_compat.rebinding.lookups import Path, lookups_in, resolved


def calls_a_forward(method: FunctionType) -> bool:
    """Whether the method itself calls a forward that we have."""
    return any(facts.kind is Kind.FORWARD for facts in _entry_points_in(method))


def reaches_a_first_order_backward(method: FunctionType) -> bool:
    """Whether it, or a helper that it names, calls a backward that cannot be differentiated."""
    functions = [method]
    for function in functions:  # The loop adds to the list as it goes.
        if any(not facts.is_differentiable for facts in _entry_points_in(function)):
            return True
        for found in map(modules.unwrapped, _functions_in(function)):
            package = str(found.__globals__.get("__name__")).partition(".")[0]
            if package not in ("deform_compat", "torch") and found not in functions:
                functions.append(found)
    return False


def is_lacking(path: Path, namespace: Namespace) -> bool:
    """Whether the path leads to an operator of a supplied module that only raises."""
    found = resolved(path, namespace)
    if found is None:  # The module may make such a function when it is asked.
        return len(path) > 1 and modules.is_supplied(resolved(path[:-1], namespace))
    return type(found) is FunctionType and found.__globals__ is vars(refusals)


def _entry_points_in(function: FunctionType) -> list[Facts]:
    exposed = map(exposed_by, _functions_in(function))
    return [entry_point.facts for entry_point in exposed if entry_point is not None]


def _functions_in(function: FunctionType) -> list[FunctionType]:
    """The Python functions that it reads from its globals."""
    paths = [lookup.path for lookup in lookups_in(function.__code__)]
    values = [resolved(path, function.__globals__) for path in paths]
    return [value for value in values if type(value) is FunctionType]
