"""Looks into other people's modules, without waking a lazy one."""

import functools
import os
import sys
from collections.abc import Iterator
from importlib.util import module_from_spec
from types import FunctionType, ModuleType
from typing import Any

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


def copy_of(function: Any) -> Any:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    del functools.update_wrapper(copy, function).__wrapped__
    return copy


def unwrapped(function: Any) -> Any:
    """Inside its decorators, which then go on working."""
    while (
        type(function) is FunctionType and function.__closure__ and "__wrapped__" in vars(function)
    ):
        function = vars(function)["__wrapped__"]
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


def callers_of_extensions() -> Iterator[tuple[Any, Any]]:
    """The autograd functions that call a known entry point, each with its undecorated forward."""
    base = globals_of(sys.modules.get("torch.autograd")).get("Function")
    for function in base.__subclasses__() if base else ():
        forward = unwrapped(getattr(vars(function).get("forward"), "__func__", None))
        names = forward.__code__.co_names if type(forward) is FunctionType else ()
        if any(part in name for name in names if "forward" in name for part in ENTRY_POINTS):
            yield function, forward


def calls_ours(forward: Any) -> bool:
    found = (forward.__globals__.get(k, sys.modules.get(k)) for k in forward.__code__.co_names)
    return any(map(is_supplied, found))
