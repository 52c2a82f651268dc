"""Swaps torchvision's Python function for a copy of ours that goes by torchvision's name.

Two things make this more than an assignment.

Pickle stores a function as its module and name, and insists on finding the same object there. So
our copy claims torchvision's module, and a saved model loads without us. Whichever of the two
functions is out of its place moves to a second home, under which it can still be pickled.

A mock may replace our copy, and put it back later. So each place remembers what each copy displaced
there, and the right function returns whichever of the mock and the patch ends first.
"""

from __future__ import annotations

import importlib
import sys
from types import FunctionType, ModuleType
from typing import NamedTuple

from deform_compat.dispatch.functions import deform_conv2d
from deform_compat.process.modules import copy_of

_NAME = "deform_conv2d"
_DEFINING_MODULE = "torchvision.ops.deform_conv"
_MODULES = ("torchvision.ops", _DEFINING_MODULE)  # The copy claims the last one that it is put in.
# Any process can import this name: Python then runs torchvision/ops/__init__.py a second time.
_SECOND_HOME = "torchvision.ops.__init__"


class _Swap(NamedTuple):
    module_name: str
    copy: object  # The copy of our function that was put there.


_MAIN_COPY = copy_of(deform_conv2d)
_copies = [_MAIN_COPY]  # The others were made to displace a mock.
_displaced: dict[_Swap, object] = {}


def take_place(permanent: bool) -> None:
    """Puts our function in torchvision's place, or takes that back from whatever is there.

    Args:
        permanent: what is there has come to stay, as a rival package's function has. It is then
            what ``give_back`` restores. Otherwise it may be a mock.
    """
    modules = [importlib.import_module(name) for name in _MODULES]
    copy = _MAIN_COPY
    for module in modules:
        theirs = getattr(module, _NAME)
        if _is_ours(theirs):
            continue
        if copy is _MAIN_COPY and not permanent and _may_be_a_mock(theirs, module):
            # The mock will put the main copy back, so what that one displaced must be remembered.
            copy = copy_of(deform_conv2d)
            _copies.append(copy)
        _swap(module, theirs, copy)


def _may_be_a_mock(function: object, module: ModuleType) -> bool:
    """Whether it has pushed the main copy out of this module, and is not what that displaced."""
    swap = _Swap(module.__name__, _MAIN_COPY)
    return swap in _displaced and _displaced[swap] is not function


def _swap(module: ModuleType, theirs: object, copy: FunctionType) -> None:
    _displaced[_Swap(module.__name__, copy)] = theirs
    setattr(module, _NAME, copy)
    copy.__module__ = module.__name__
    was_defined_here = getattr(theirs, "__module__", None) == module.__name__
    if was_defined_here and module.__name__ == _DEFINING_MODULE:
        _move_to_second_home(theirs)


def give_back() -> None:
    """Undoes ``take_place``. A later patch by someone else is theirs to undo."""
    in_second_home = getattr(sys.modules.get(_SECOND_HOME), _NAME, None)
    if in_second_home is not None and in_second_home is not _MAIN_COPY:
        in_second_home.__module__ = _DEFINING_MODULE
    _move_to_second_home(_MAIN_COPY)  # A model may still hold it, and be saved.
    for module_name in _MODULES:
        module = sys.modules.get(module_name)
        function = getattr(module, _NAME, None)
        swap = _Swap(module_name, function)
        if _is_ours(function) and swap in _displaced:
            setattr(module, _NAME, _displaced.pop(swap))


def _is_ours(function: object) -> bool:
    """It compares identities, since someone else's object may have no hash, or equal anything."""
    return any(function is copy for copy in _copies)


def _move_to_second_home(function: object) -> None:
    home = sys.modules.setdefault(_SECOND_HOME, ModuleType(_SECOND_HOME))
    setattr(home, _NAME, function)
    function.__module__ = _SECOND_HOME
