"""Lets a method that refuses other devices than CUDA run there, on our extension.

The refusal protects a real build, which may crash on a tensor that is not on a GPU. So where the
method calls an extension that we did not supply, that call gets a detour: CUDA tensors go to their
build, and all others to ours.

Only a copy of the method is changed. Each detour is a new global in the method's module, which the
copy reads in place of the extension's name. That global is removed when the copy is freed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, SimpleNamespace

from deform_compat.extensions import finder, real_builds
from deform_compat.extensions.entry_points.exposing import exposed_by
from deform_compat.extensions.real_builds import Function
from deform_compat.names import ENTRY_POINTS
from deform_compat.process import deformable_code, modules
from deform_compat.process.modules import Namespace, is_module
from deform_compat.rebinding import editing, supplied_calls
from deform_compat.rebinding.cuda_refusals import Refusals
from deform_compat.rebinding.lookups import Lookup, Path, lookups_in, resolved

_HARMLESS_PACKAGES = ("builtins", "math", "time", "torch")  # Their compiled code needs no GPU.


class MustRefuseError(Exception):
    """The refusal protects something that we cannot run. The text says what."""


def without_refusal(method: FunctionType) -> FunctionType:
    """A copy of the method, or the method itself if it refuses nothing."""
    refusals = Refusals(method.__code__)
    if not refusals.are_removable():
        return method
    detours = _detours_for(method, refusals.lookups_on_cuda_alone())
    names = {lookup: editing.new_global_name() for lookup in detours}
    new_globals = {names[lookup]: detour for lookup, detour in detours.items()}
    return editing.copy_with(method, refusals.removed(names), new_globals)


def may_reach_us(method: FunctionType) -> bool:
    """Whether it calls a supplied extension, or a real build whose deformable calls we may take."""
    if deformable_code.calls_ours(method):
        return True
    return any(
        real_builds.is_guarded(resolved(lookup.path, method.__globals__))
        for lookup in lookups_in(method.__code__)
        if _names_an_entry_point(lookup.path)
    )


def _detours_for(method: FunctionType, on_cuda_alone: Sequence[Lookup]) -> dict[Lookup, object]:
    """Goes through what the refusal protects, and raises if any of that cannot run elsewhere."""
    namespace = method.__globals__
    detours = {}
    calls_an_extension = False
    for lookup in on_cuda_alone:
        found = resolved(lookup.path, namespace)
        dotted = ".".join(lookup.path)
        if supplied_calls.is_lacking(lookup.path, namespace):
            raise MustRefuseError(f"it calls `{dotted}`, which we lack")
        if _names_an_entry_point(lookup.path):
            calls_an_extension = True
            if not _is_python(lookup.path, namespace):
                detours[lookup] = _detour(lookup.path, namespace)
            elif exposed_by(found) is None and real_builds.is_any_loaded():
                raise MustRefuseError(f"`{dotted}` may pass its tensors on to a real build")
        elif real_builds.is_guarded(found):
            raise MustRefuseError(f"`{dotted}` may pass its tensors on to a real build")
        elif _is_compiled_elsewhere(found):
            raise MustRefuseError(f"it calls `{dotted}`, which we lack")
    if not calls_an_extension and not deformable_code.calls_ours(method):
        raise MustRefuseError(f"we cannot tell what its {method.__name__} needs CUDA for")
    return detours


def _detour(path: Path, namespace: Namespace) -> object:
    """An object to take the place of the path's global, with the same attributes below it."""
    *owners, name = path
    dotted = ".".join(path)
    module_name = owners[-1] if owners else ""  # The function may have been imported by name.
    supplied = modules.loaded(finder.spec_for(module_name))
    ours = getattr(supplied, name, None)
    if ours is None:
        raise MustRefuseError(f"it calls `{dotted}`, which we lack")
    label = ".".join([str(namespace.get("__name__", "")), *owners])
    detour: object = _by_device(modules.reader(dotted, namespace), ours, label, name)
    for attribute in reversed(path[1:]):
        detour = SimpleNamespace(**{attribute: detour})
    return detour


def _by_device(
    find_theirs: Callable[[], Function], ours: Function, label: str, name: str
) -> Function:
    """Their function is looked up at each call, as the method itself would have done.

    ``label`` is what the report and the warnings call their build.
    """

    def call_theirs(*arguments: object, **keywords: object) -> object:
        return find_theirs()(*arguments, **keywords)

    # This is for a build that the finder does not know by name, and so has not guarded.
    guarded = real_builds.Build(label, load_ours=lambda: {name: ours}).guarded(name, call_theirs)

    def entry_point(*arguments: object, **keywords: object) -> object:
        if not getattr(real_builds.first_argument(arguments, keywords), "is_cuda", False):
            return ours(*arguments, **keywords)
        try:
            theirs = find_theirs()
        except (NameError, AttributeError):  # The import of their build failed.
            return ours(*arguments, **keywords)
        if real_builds.is_guarded(theirs):
            return theirs(*arguments, **keywords)
        return guarded(*arguments, **keywords)

    return entry_point


def _names_an_entry_point(path: Path) -> bool:
    return deformable_code.is_entry_point(path[-1], ENTRY_POINTS)


def _is_python(path: Path, namespace: Namespace) -> bool:
    """Whether the path leads to Python code, which must run as it is.

    Our own entry points are Python. So is a helper, a class or a proxy of theirs, which may have
    arithmetic of its own. A real build is not, and neither is a name whose import failed.
    """
    for length in range(1, len(path)):
        owner = resolved(path[:length], namespace)
        if owner is not None and not is_module(owner):
            return True
    found = resolved(path, namespace)
    if found is None or real_builds.is_guarded(found):
        return False
    is_an_operator = type(found).__module__.startswith("torch.")  # It comes from ``torch.ops``.
    return type(found) is not BuiltinFunctionType and not is_an_operator


def _is_compiled_elsewhere(function: object) -> bool:
    if type(function) is not BuiltinFunctionType:
        return False
    package = str(function.__module__).partition(".")[0]
    return package not in _HARMLESS_PACKAGES
