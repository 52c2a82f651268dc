"""Swaps torchvision's Python function for ours."""

import importlib
import sys
from types import ModuleType
from typing import Any

from deform_compat.dispatch.functions import deform_conv2d

HOMES = ("torchvision.ops", "torchvision.ops.deform_conv")
# Pickle finds a function by its module's name, and insists on finding the same object. So while
# ours has its place, torchvision's goes by this name, which any process can import without us.
_SECOND_HOME = "torchvision.ops.__init__"

_displaced: dict[str, Any] = {}


def take_place() -> None:
    """Also takes the place back from a function that another package put there since."""
    for name in HOMES:
        module: Any = importlib.import_module(name)
        found = module.deform_conv2d
        if found is not deform_conv2d:
            _displaced[name], module.deform_conv2d = found, deform_conv2d
        if getattr(found, "__module__", None) == name == HOMES[1]:
            home: Any = sys.modules.setdefault(_SECOND_HOME, ModuleType(_SECOND_HOME))
            home.deform_conv2d, found.__module__ = found, _SECOND_HOME


def give_back() -> None:
    while _displaced:
        name, original = _displaced.popitem()
        module: Any = sys.modules[name]
        if module.deform_conv2d is deform_conv2d:  # a later patch by someone else is theirs to undo
            module.deform_conv2d = original
    stock = getattr(sys.modules.pop(_SECOND_HOME, None), "deform_conv2d", None)
    if stock is not None:
        stock.__module__ = HOMES[1]
