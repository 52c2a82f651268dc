"""Lets a method that refuses other devices than CUDA run there, on our extension.

The refusal protects a real build, which may crash on a tensor that is not on a GPU. So where the
method calls an extension that we did not supply, that call gets a detour: CUDA tensors go to their
build, and all others to ours.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from deform_compat.extensions import finder, real_builds
from deform_compat.names import COMMON, ENTRY_POINTS
from deform_compat.process import modules
from deform_compat.rebinding.cuda_refusals import Lookup, Refusals, lookups_in

_HARMLESS_PACKAGES = ("builtins", "math", "time", "torch")
_numbers = itertools.count()


class MustRefuseError(Exception):
    """The refusal protects something that we cannot run. The text says what."""


def without_refusal(method: FunctionType) -> FunctionType:
    """A copy, or the method itself if it refuses nothing."""
    if not (refusals := Refusals(method.__code__)):
        return method
    namespace = method.__globals__
    detours: dict[Lookup, object] = {}
    calls_an_extension = False
    for lookup in refusals.lookups_on_cuda_alone():
        found = _resolved(lookup.path, namespace)
        if modules.is_entry_point(lookup.path[-1], ENTRY_POINTS):
            calls_an_extension = True
            if not _is_python(lookup.path, namespace):
                detours[lookup] = _detour(lookup.path, namespace)
            elif not _is_supplied(found) and real_builds.is_any_loaded():
                path = ".".join(lookup.path)
                raise MustRefuseError(f"`{path}` may pass its tensors on to a real build")
        elif _is_compiled_elsewhere(found):
            raise MustRefuseError(f"it calls `{'.'.join(lookup.path)}`, which we lack")
    if not calls_an_extension and not modules.calls_ours(method):
        raise MustRefuseError(f"we cannot tell what its {method.__name__} needs CUDA for")
    copy = modules.copy_of(method, method.__closure__)
    names = {lookup: f"_deform_compat_detour_{next(_numbers)}" for lookup in detours}
    copy.__code__ = refusals.removed(names)
    for lookup, name in names.items():
        namespace[name] = detours[lookup]
        weakref.finalize(copy, namespace.pop, name, None)  # a graph may need it after the undo
    return copy


def may_reach_us(method: FunctionType) -> bool:
    """Through a supplied extension, or a real build whose deformable calls we may take."""
    paths = [lookup.path for lookup in lookups_in(method.__code__)]
    entry_points = [path for path in paths if modules.is_entry_point(path[-1], ENTRY_POINTS)]
    found = [_resolved(path, method.__globals__) for path in entry_points]
    return modules.calls_ours(method) or any(map(real_builds.is_guarded, found))


def _detour(path: Sequence[str], namespace: dict[str, Any]) -> object:
    """Takes the place of the global that ``path`` begins with."""
    *owners, name = path
    supplied = modules.loaded(finder.spec_for(owners[-1] if owners else "", COMMON))
    if (ours := getattr(supplied, name, None)) is None:
        raise MustRefuseError(f"it calls `{'.'.join(path)}`, which we lack")
    label = ".".join([namespace.get("__name__", ""), *owners])
    detour: object = _by_device(modules.reader(".".join(path), namespace), ours, label, name)
    for attribute in reversed(path[1:]):
        detour = SimpleNamespace(**{attribute: detour})
    return detour


def _by_device(find_theirs: Callable[[], Any], ours: Any, label: str, name: str) -> Any:
    build = real_builds.Build(label, lambda: {name: ours})
    on_their_build = build.guarded(name, lambda *given, **named: find_theirs()(*given, **named))

    def entry_point(*arguments: Any, **keywords: Any) -> Any:
        first = next(iter((*arguments, *keywords.values())))
        if not first.is_cuda:
            return ours(*arguments, **keywords)
        try:
            theirs = find_theirs()
        except (NameError, AttributeError):  # its import failed
            return ours(*arguments, **keywords)
        guarded = theirs if real_builds.is_guarded(theirs) else on_their_build
        return guarded(*arguments, **keywords)

    return entry_point


def _resolved(path: Sequence[str], namespace: dict[str, Any]) -> object:
    """Through modules alone, so that nothing is woken or run."""
    found = namespace.get(path[0])
    for attribute in path[1:]:
        found = modules.globals_of(found).get(attribute)
    return found


def _is_python(path: Sequence[str], namespace: dict[str, Any]) -> bool:
    """Ours is. So is a helper, a class or a proxy of theirs, with their own arithmetic."""
    owners = [_resolved(path[:length], namespace) for length in range(1, len(path))]
    if any(one is not None and not issubclass(type(one), ModuleType) for one in owners):
        return True
    found = _resolved(path, namespace)
    is_compiled = type(found) is BuiltinFunctionType or type(found).__module__.startswith("torch.")
    return not (found is None or is_compiled or real_builds.is_guarded(found))


def _is_supplied(function: object) -> bool:
    """Only the entry points that ``adapters.adapter`` makes have this attribute."""
    return hasattr(function, "parameters_of")


def _is_compiled_elsewhere(function: object) -> bool:
    if type(function) is not BuiltinFunctionType:
        return False
    return str(function.__module__).partition(".")[0] not in _HARMLESS_PACKAGES
