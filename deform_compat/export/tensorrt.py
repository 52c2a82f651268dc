"""Hooks Torch-TensorRT, which has no converter for these operators but takes decompositions."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from deform_compat.export import decomposition


def attach(lowering: Any, undo: ExitStack) -> None:
    """A decomposition that is there already stays, and so does one that later replaces ours."""
    theirs = lowering.TORCH_TRT_DECOMPOSITIONS
    ours = decomposition.table()

    def detach() -> None:
        for overload, function in ours.items():
            if theirs.get(overload) is function:
                del theirs[overload]

    for overload, function in ours.items():
        theirs.setdefault(overload, function)
    undo.callback(detach)
