"""Finds the code that is importing a module at this moment."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

from deform_compat.names import EXTENSION_ENDINGS, any_is_deformable
from deform_compat.process.modules import code_inside, frames_from

_MACHINERY = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "deform_compat")
# Huawei's two have deformable kernels with contracts of their own, which npu/ calls.
_NEVER_TOUCHED = {"deform_compat", "numpy", "scipy", "sympy", "torch", "torchvision", "triton"}
_NEVER_TOUCHED |= {"torch_npu", "mx_driving"}
_NEVER_TOUCHED |= getattr(sys, "stdlib_module_names", set())  # Python 3.9 has no such list.


def is_never_touched(module_name: str) -> bool:
    """Whether the module belongs to a package that has nothing for us to supply or take over."""
    package = module_name.partition(".")[0]
    return package in _NEVER_TOUCHED


def nearest() -> FrameType | None:
    """The nearest frame that is neither ours nor the import system's."""
    return next((frame for frame in frames_from(sys._getframe()) if not is_machinery(frame)), None)


def is_machinery(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _MACHINERY


def seems_to_want_an_extension(frame: FrameType, module_name: str) -> bool:
    """Whether the module is named like one, or the frame's code names a deformable function."""
    if is_never_touched(str(frame.f_globals.get("__name__"))):
        return False
    if module_name.endswith(EXTENSION_ENDINGS):
        return True
    names = " ".join(_names_in(frame.f_code))  # One long text is searched faster than many names.
    return any_is_deformable([names])


def _names_in(code: CodeType) -> list[str]:
    """Those in the classes and functions that it defines, too."""
    names = list(code.co_names)
    for inner in code_inside(code):
        names += _names_in(inner)
    return names
