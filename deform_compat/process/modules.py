"""Looks into other people's modules, functions and classes, without running any of their code.

A lazy module imports things when an attribute is read, and a proxy may answer ``isinstance`` with
code of its own. So this file reads dictionaries directly, and tests ``type(value)``.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

Namespace = dict[str, Any]  # A module's globals.

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))
SUPPLIED = os.path.join(PACKAGE_FOLDER, "extensions", "supplied")  # The folder of our stand-ins.


# Modules.


def is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def globals_of(module: object) -> Namespace:
    """It is empty for anything but a module, since ``sys.modules`` may hold any object."""
    if not is_module(module):
        return {}
    namespace: Namespace = object.__getattribute__(module, "__dict__")
    return namespace


def all_globals() -> list[Namespace]:
    """The globals of every loaded module."""
    return [globals_of(module) for module in tuple(sys.modules.values())]


def is_supplied(module: object) -> bool:
    """Whether it is one of our stand-ins for an extension."""
    return str(globals_of(module).get("__file__")).startswith(SUPPLIED)


def loaded(spec: ModuleSpec | None) -> ModuleType:
    """Runs a module without entering it in ``sys.modules``."""
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


# Undoing a replacement. If someone else has replaced ours since, that patch is theirs to undo.


def restore(owner: object, name: str, ours: object, theirs: object) -> None:
    """Puts ``theirs`` back as an attribute, if that is still ``ours``."""
    if getattr(owner, name, None) is ours:
        setattr(owner, name, theirs)


def restore_in_class(owner: type | ModuleType, name: str, ours: object, theirs: object) -> None:
    """``restore`` for a method. ``theirs`` is None if the class had only inherited one."""
    if vars(owner).get(name) is not ours:
        return
    if theirs is None:
        delattr(owner, name)
    else:
        setattr(owner, name, theirs)


# Functions and their code.


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """That frame, and then each of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def copy_of(
    function: Callable[..., object], closure: tuple[CellType, ...] | None = None
) -> FunctionType:
    """A new function with the same code, globals, defaults, name and attributes."""
    copy = FunctionType(
        function.__code__, function.__globals__, argdefs=function.__defaults__, closure=closure
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del vars(copy)["__wrapped__"]  # A copy is no wrapper, so nothing may unwrap it.
    return copy


def code_inside(code: CodeType) -> list[CodeType]:
    """The code of the functions and comprehensions that this code defines."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def reader(path: str, namespace: Namespace) -> Callable[[], Any]:
    """A function that looks up a dotted name as code with these globals would.

    It is real code with those globals, so Dynamo and cloudpickle treat it like the module's own.
    """
    expression = compile(f"lambda: {path}", "<deform_compat>", "eval")
    (code_of_lambda,) = code_inside(expression)
    return FunctionType(code_of_lambda, namespace)


def wrapped_by(function: object) -> Any:
    """What a decorator's wrapper is around, or None if this is no such wrapper."""
    if type(function) is not FunctionType or not function.__closure__:
        return None
    return vars(function).get("__wrapped__")


def unwrapped(function: object) -> Any:
    """What is inside all of a function's decorators. If that is changed, they go on working."""
    inner = wrapped_by(function)
    while inner is not None:
        function = inner
        inner = wrapped_by(function)
    return function


def parameters_of(function: FunctionType) -> tuple[str, ...]:
    """The names of the parameters that can be passed by position."""
    code = function.__code__
    return code.co_varnames[: code.co_argcount]


def name_of(function: FunctionType | type) -> str:
    """The whole name of a function or a class."""
    return f"{function.__module__}.{function.__qualname__}"
