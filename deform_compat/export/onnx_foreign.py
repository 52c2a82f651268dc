"""Other packages' autograd functions, which the legacy exporter turns into mmdeploy's nodes."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from deform_compat.export.decomposition import forced
from deform_compat.names import SUPPLY, foreign

# Each function's name, and the extension that it calls.
_EXTENSIONS = {name: row.module for row in foreign(SUPPLY) for name in row.function.split()}
_PACKAGE = Path(__file__).parents[1]


class _HiddenWhenForced:
    """An attribute that is missing inside ``force_decomposition()``, in that thread alone."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __get__(self, instance: Any, owner: Any) -> Any:
        if forced.get():
            raise AttributeError("symbolic")
        return self._real.__get__(instance, owner)


def hide_symbolics(undo: ExitStack) -> None:
    """Without its ``symbolic``, a function is exported as the operators that it ran.

    A compiled extension runs none that the tracer sees, so only those that we supply qualify.
    """
    for function in torch.autograd.Function.__subclasses__():
        extension, real = _EXTENSIONS.get(function.__name__), vars(function).get("symbolic")
        is_shown = real and not isinstance(real, _HiddenWhenForced)
        if extension and is_shown and _is_supplied(extension):
            undo.callback(setattr, function, "symbolic", real)
            function.symbolic = _HiddenWhenForced(real)  # type: ignore[attr-defined]


def _is_supplied(extension: str) -> bool:
    file = getattr(sys.modules.get(extension), "__file__", None)
    return file is not None and _PACKAGE in Path(file).parents
