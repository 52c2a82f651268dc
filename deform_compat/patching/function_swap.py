"""Swaps torchvision's Python function for ours."""

from __future__ import annotations

import importlib
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from deform_compat.dispatch.conv import deform_conv2d

HOMES = ("torchvision.ops", "torchvision.ops.deform_conv")


def swap_function(undo: ExitStack) -> None:
    """Also takes the place back from a function that another package put there since."""
    for name in HOMES:
        module: Any = importlib.import_module(name)
        if module.deform_conv2d is not deform_conv2d:
            undo.callback(_restore, module, module.deform_conv2d)
            module.deform_conv2d = deform_conv2d


def _restore(module: ModuleType, original: object) -> None:
    if module.deform_conv2d is deform_conv2d:  # a later patch by someone else is theirs to undo
        module.deform_conv2d = original  # type: ignore[attr-defined]
