"""Looks into other people's modules, without waking a lazy one."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.util import module_from_spec
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, cast

from deform_compat.names import ATTENTION_COPIES, ENTRY_POINTS

SUPPLIED = os.path.join(os.path.dirname(os.path.dirname(__file__)), "extensions", "supplied")
_PATHS = [name.partition(".") for name in ATTENTION_COPIES]


def globals_of(module: object) -> dict[str, Any]:
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}  # type: ignore[no-any-return]


def all_globals() -> list[dict[str, Any]]:
    return [globals_of(module) for module in tuple(sys.modules.values())]


def is_supplied(module: object) -> bool:
    return str(globals_of(module).get("__file__")).startswith(SUPPLIED)


def loaded(spec: Any) -> ModuleType:
    """A module that is not entered in ``sys.modules``."""
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def restore(owner: object, name: str, ours: object, theirs: object) -> None:
    if getattr(owner, name, None) is ours:  # a later patch by someone else is theirs to undo
        setattr(owner, name, theirs)


def restore_in_class(owner: type, name: str, ours: object, theirs: object) -> None:
    """For a method. ``theirs`` is None if the class had only inherited one."""
    if vars(owner).get(name) is not ours:  # a later patch by someone else is theirs to undo
        return
    if theirs is None:
        delattr(owner, name)
    else:
        setattr(owner, name, theirs)


def frames_from(frame: "FrameType | None") -> Iterator[FrameType]:
    """That one, and then each of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def copy_of(function: Any, closure: "tuple[CellType, ...] | None" = None) -> FunctionType:
    code, names = function.__code__, function.__globals__
    copy = FunctionType(code, names, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    del functools.update_wrapper(copy, function).__wrapped__
    return copy


def code_inside(code: CodeType) -> list[CodeType]:
    """That of the functions and comprehensions that it defines."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def reader(path: str, namespace: dict[str, Any]) -> Callable[[], Any]:
    """A function that looks up a dotted name as code with these globals would.

    It is real code with those globals, so Dynamo and cloudpickle treat it as they treat theirs.
    """
    (code,) = code_inside(compile(f"lambda: {path}", "<deform_compat>", "eval"))
    return FunctionType(code, namespace)


def wrapped_by(function: Any) -> Any:
    """What a decorator's wrapper is around, or None."""
    is_wrapper = type(function) is FunctionType and function.__closure__
    return vars(function).get("__wrapped__") if is_wrapper else None


def unwrapped(function: Any) -> Any:
    """Inside its decorators, which then go on working."""
    while (inner := wrapped_by(function)) is not None:
        function = inner
    return function


def attention_copies(names: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """In a module's globals: whatever has one of the known names, with its whole name."""
    for name, _, method in _PATHS:
        if (found := names.get(name)) is None or issubclass(type(found), ModuleType):
            continue
        if method:  # whole layers have this name too
            found = unwrapped(vars(found).get(method)) if isinstance(found, type) else None
            if type(found) is not FunctionType or "sampling_locations" not in parameters_of(found):
                continue
        found = unwrapped(found)
        is_function = type(found) is FunctionType
        yield name_of(found) if is_function else f"{names['__name__']}.{name}", found


def parameters_of(function: Any) -> tuple[str, ...]:
    return tuple(function.__code__.co_varnames[: function.__code__.co_argcount])


def name_of(function: Any) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def autograd_functions() -> list[type]:
    base = globals_of(sys.modules.get("torch.autograd")).get("Function")
    return base.__subclasses__() if base else []


def methods_of(function: type) -> dict[str, FunctionType]:
    """An autograd function's own forward and then its backward, if they are plain Python."""
    found = {}
    for role in ("forward", "backward"):
        method = vars(function).get(role)
        if type(method) is not staticmethod or type(unwrapped(method.__func__)) is not FunctionType:
            break
        found[role] = cast(FunctionType, method.__func__)
    return found


def is_entry_point(name: str, known: Sequence[str]) -> bool:
    return ("forward" in name or "backward" in name) and any(part in name for part in known)


def calls_an_entry_point(function: type, known: Sequence[str]) -> bool:
    codes = [unwrapped(method).__code__ for method in methods_of(function).values()]
    return any(is_entry_point(name, known) for code in codes for name in code.co_names)


def callers_of_extensions() -> Iterator[tuple[Any, Any]]:
    """The autograd functions around a deformable operator, each with its undecorated forward."""
    for function in autograd_functions():
        if calls_an_entry_point(function, ENTRY_POINTS):
            yield function, unwrapped(methods_of(function)["forward"])


def calls_ours(method: Any) -> bool:
    """Whether it names a module that we supplied, or a function that was imported from one."""
    found = [method.__globals__.get(k, sys.modules.get(k)) for k in method.__code__.co_names]
    homes = [sys.modules.get(one.__module__) for one in found if type(one) is FunctionType]
    return any(map(is_supplied, found + homes))
