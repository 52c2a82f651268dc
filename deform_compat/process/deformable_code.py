"""Recognises other people's deformable code, without running any of it.

There are two kinds: copies of attention in plain PyTorch, and autograd functions around a compiled
extension. rebinding/ takes them over, and the report names them.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from deform_compat.names import ATTENTION_COPIES, ENTRY_POINTS
from deform_compat.process.modules import (
    Namespace,
    globals_of,
    is_module,
    is_supplied,
    name_of,
    parameters_of,
    unwrapped,
)


class AttentionCopy(NamedTuple):
    name: str  # The whole name, with the module's.
    function: Any  # Without its decorators. It may be scripted, or no function at all.


def attention_copies(namespace: Namespace) -> Iterator[AttentionCopy]:
    """Whatever has one of the names in ``ATTENTION_COPIES`` among a module's globals."""
    for known_name in ATTENTION_COPIES:
        global_name, is_method, method_name = known_name.partition(".")
        value = namespace.get(global_name)
        if value is None or is_module(value):
            continue
        function = _attention_method(value, method_name) if is_method else unwrapped(value)
        if type(function) is FunctionType:
            yield AttentionCopy(name_of(function), function)
        elif function is not None:
            yield AttentionCopy(f"{namespace['__name__']}.{global_name}", function)


def _attention_method(owner: object, method_name: str) -> FunctionType | None:
    """Whole layers have the same class name, but they predict the locations themselves."""
    if not isinstance(owner, type):
        return None
    method = unwrapped(vars(owner).get(method_name))
    if type(method) is FunctionType and "sampling_locations" in parameters_of(method):
        return method
    return None


class ExtensionCaller(NamedTuple):
    function: type  # A subclass of torch.autograd.Function.
    forward: FunctionType  # Without its decorators.


def autograd_functions() -> list[type]:
    """The direct subclasses of ``torch.autograd.Function``. It does not import torch."""
    base: type | None = globals_of(sys.modules.get("torch.autograd")).get("Function")
    if base is None:
        return []
    return base.__subclasses__()


def methods_of(function: type) -> dict[str, FunctionType]:
    """An autograd function's own "forward" and "backward", if they are plain Python.

    Without such a forward, the backward is left out too.
    """
    methods = {}
    for name in ("forward", "backward"):
        static = vars(function).get(name)
        if type(static) is not staticmethod:
            break
        method: Any = static.__func__
        if type(unwrapped(method)) is not FunctionType:
            break
        methods[name] = method
    return methods


def is_entry_point(name: str, known: Sequence[str]) -> bool:
    """Whether an extension's function has such a name. Its name is all there is to go by."""
    has_direction = "forward" in name or "backward" in name
    return has_direction and any(part in name for part in known)


def calls_an_entry_point(function: type, known: Sequence[str]) -> bool:
    """Whether an autograd function's forward or backward names one."""
    for method in methods_of(function).values():
        names_used = unwrapped(method).__code__.co_names
        if any(is_entry_point(name, known) for name in names_used):
            return True
    return False


def callers_of_extensions(known: Sequence[str] = ENTRY_POINTS) -> Iterator[ExtensionCaller]:
    """The autograd functions that call an entry point with one of these in its name."""
    for function in autograd_functions():
        if calls_an_entry_point(function, known):
            forward = methods_of(function)["forward"]
            yield ExtensionCaller(function, unwrapped(forward))


def calls_ours(method: FunctionType) -> bool:
    """Whether it names a module that we supplied, or a function that was imported from one."""
    for name in method.__code__.co_names:
        # A name that is not among the globals may be a module that the method imports itself.
        value = method.__globals__.get(name, sys.modules.get(name))
        module = sys.modules.get(value.__module__) if type(value) is FunctionType else value
        if is_supplied(module):
            return True
    return False
