"""Swaps torchvision's Python function for a copy of ours that goes by torchvision's name.

Pickle finds a function by its module and name, and insists on finding the same object. So the copy
pickles as torchvision's, and whichever of the two is out of its place gets a second home, which
any process can import without us.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

from deform_compat.dispatch.functions import deform_conv2d
from deform_compat.process.modules import copy_of

HOMES = ("torchvision.ops", "torchvision.ops.deform_conv")
_SECOND_HOME = "torchvision.ops.__init__"

_FIRST = copy_of(deform_conv2d)
_displaced: dict[tuple[str, int], Any] = {}  # by the module and the id of the copy in its place
_copies = [_FIRST]


def take_place(for_good: bool = False) -> None:
    """Also takes the place back from a function that was put there since.

    That may be a mock, which later puts our first copy back. So another copy takes its place,
    unless the function came ``for_good``.
    """
    modules: list[Any] = [importlib.import_module(name) for name in HOMES]
    copy = _FIRST
    for module in modules:
        found, name = module.deform_conv2d, module.__name__
        if _is_ours(found):
            continue
        is_second = _displaced.get((name, id(_FIRST)), found) is not found
        if is_second and copy is _FIRST and not for_good:
            _copies.append(copy := copy_of(deform_conv2d))
        _displaced[name, id(copy)], module.deform_conv2d = found, copy
        copy.__module__ = name
        if getattr(found, "__module__", None) == name == HOMES[1]:
            _move_to_second_home(found)


def give_back() -> None:
    """A later patch by someone else is theirs to undo."""
    theirs = getattr(sys.modules.get(_SECOND_HOME), "deform_conv2d", _FIRST)
    if theirs is not _FIRST:
        theirs.__module__ = HOMES[1]
    _move_to_second_home(_FIRST)
    for name in HOMES:
        module: Any = sys.modules.get(name)
        if (name, id(getattr(module, "deform_conv2d", None))) in _displaced:
            module.deform_conv2d = _displaced.pop((name, id(module.deform_conv2d)))


def _is_ours(function: object) -> bool:
    return any(function is copy for copy in _copies)


def _move_to_second_home(function: Any) -> None:
    home: Any = sys.modules.setdefault(_SECOND_HOME, ModuleType(_SECOND_HOME))
    home.deform_conv2d, function.__module__ = function, _SECOND_HOME
