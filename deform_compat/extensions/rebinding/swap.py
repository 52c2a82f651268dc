"""Makes every name for another package's function lead to ours, until the undo."""

from __future__ import annotations

import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

_logger = logging.getLogger("deform_compat")
replacements: dict[str, Callable[..., Any]] = {}


def rebind(module: ModuleType, name: str, adapter: str, undo: ExitStack) -> None:
    """``adapter`` makes the replacement from the original. It gives None for one it cannot read."""
    owner, _, attribute = name.rpartition(".")
    found = getattr(getattr(module, owner, None) if owner else module, attribute, None)
    if found is None:
        return
    home, _, maker = adapter.partition(".")
    replace = getattr(importlib.import_module(f"{__package__}.{home}"), maker)
    in_place = can_swap_code(found)
    original = _copy(found) if in_place else found
    replacement = replace(original)
    if replacement is None:
        _logger.info("%s.%s is left alone: its parameters have changed", module.__name__, name)
    elif in_place:
        _swap_code(found, original, replacement, undo)
    else:
        replacement.__module__ = module.__name__  # so that a pickle names theirs
        replacement.__name__ = replacement.__qualname__ = name
        _swap_names(original, replacement)
        undo.callback(_swap_names, replacement, original)


def can_swap_code(function: object) -> bool:
    return isinstance(function, FunctionType) and not function.__closure__


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    del functools.update_wrapper(copy, function).__wrapped__
    return copy


def _swap_code(
    function: Any, original: FunctionType, replacement: Callable[..., Any], undo: ExitStack
) -> None:
    """The function stays the same object, so it pickles as before, and whoever holds it is served.

    It keeps its parameters too, which torch.compile remembers, and passes them on by position.
    """
    key, scratch = f"{function.__module__}.{function.__qualname__}", dict[str, Any]()
    parameters = ", ".join(inspect.signature(original).parameters)
    source = (
        f"def forwarder({parameters}):\n"
        f"    from {__name__} import replacements\n"
        f"    return replacements[{key!r}]({parameters})"
    )
    exec(compile(source, f"<deform_compat's {key}>", "exec"), scratch)
    replacements[key] = replacement  # it outlasts the undo, for a call that has just begun
    function.__wrapped__ = original  # for inspect and TorchScript
    undo.callback(delattr, function, "__wrapped__")
    undo.callback(setattr, function, "__code__", function.__code__)
    function.__code__ = scratch["forwarder"].__code__.replace(co_name=function.__name__)


def _swap_names(old: object, new: object) -> None:
    """For what has no code of its own, such as an autograd function's ``apply``."""
    for module in tuple(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
            names.update({name: new for name, value in names.copy().items() if value is old})
