"""Looks into other people's modules, without waking a lazy one."""

import os
import sys

from deform_compat.names import ATTENTION_COPIES, ENTRY_POINTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

SUPPLIED = os.path.join(os.path.dirname(os.path.dirname(__file__)), "extensions", "supplied")
_MODULE, _FUNCTION = type(sys), type(lambda: None)  # the start-up cannot afford their module
_PATHS = [name.partition(".") for name in ATTENTION_COPIES]


def globals_of(module: object) -> "dict[str, Any]":
    is_module = issubclass(type(module), _MODULE)
    return object.__getattribute__(module, "__dict__") if is_module else {}  # type: ignore[no-any-return]


def all_globals() -> "list[dict[str, Any]]":
    return [globals_of(module) for module in tuple(sys.modules.values())]


def is_supplied(module: object) -> bool:
    return str(globals_of(module).get("__file__")).startswith(SUPPLIED)


def restore(owner: object, name: str, ours: object, theirs: object) -> None:
    if getattr(owner, name, None) is ours:  # a later patch by someone else is theirs to undo
        setattr(owner, name, theirs)


def unwrapped(function: "Any") -> "Any":
    """Inside its decorators, which then go on working."""
    while type(function) is _FUNCTION and function.__closure__ and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    return function


def attention_copies(names: "dict[str, Any]") -> "Iterator[tuple[str, Any]]":
    """In a module's globals: whatever has one of the known names, with its whole name."""
    for name, _, method in _PATHS:
        if (found := names.get(name)) is None or issubclass(type(found), _MODULE):
            continue
        if method:  # whole layers have this name too
            found = unwrapped(vars(found).get(method)) if isinstance(found, type) else None
            if type(found) is not _FUNCTION or "sampling_locations" not in parameters_of(found):
                continue
        found = unwrapped(found)
        is_function = type(found) is _FUNCTION
        yield name_of(found) if is_function else f"{names['__name__']}.{name}", found


def parameters_of(function: "Any") -> tuple[str, ...]:
    return tuple(function.__code__.co_varnames[: function.__code__.co_argcount])


def name_of(function: "Any") -> str:
    return f"{function.__module__}.{function.__qualname__}"


def callers_of_extensions() -> "Iterator[tuple[Any, Any]]":
    """The autograd functions that call a known entry point, each with its undecorated forward."""
    base = globals_of(sys.modules.get("torch.autograd")).get("Function")
    for function in base.__subclasses__() if base else ():
        forward = unwrapped(getattr(vars(function).get("forward"), "__func__", None))
        names = forward.__code__.co_names if type(forward) is _FUNCTION else ()
        if any(part in name for name in names if "forward" in name for part in ENTRY_POINTS):
            yield function, forward


def calls_ours(forward: "Any") -> bool:
    found = (forward.__globals__.get(k, sys.modules.get(k)) for k in forward.__code__.co_names)
    return any(map(is_supplied, found))
