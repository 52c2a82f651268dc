"""Other packages' autograd functions, which the legacy exporter turns into mmdeploy's nodes."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from pathlib import Path

import torch

# Each function's name, and the extension that it calls.
_EXTENSIONS = {
    "DCNv3Function": "DCNv3",
    "DeformConv2dFunction": "mmcv._ext",
    "ModulatedDeformConv2dFunction": "mmcv._ext",
    "_DCNv2": "_ext",
}
_PACKAGE = Path(__file__).parents[1]


def hide_symbolics(undo: ExitStack) -> None:
    """Without its ``symbolic``, a function is exported as the operators that it ran.

    A compiled extension runs none that the tracer sees, so only those that we supply qualify.
    """
    for function in torch.autograd.Function.__subclasses__():
        extension = _EXTENSIONS.get(function.__name__)
        if extension and "symbolic" in vars(function) and _is_supplied(extension):
            undo.callback(setattr, function, "symbolic", vars(function)["symbolic"])
            delattr(function, "symbolic")


def _is_supplied(extension: str) -> bool:
    file = getattr(sys.modules.get(extension), "__file__", None)
    return file is not None and _PACKAGE in Path(file).parents
