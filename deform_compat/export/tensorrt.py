"""Torch-TensorRT, which has no converter for either operator but takes decompositions."""

from contextlib import ExitStack
from typing import Any

from deform_compat.export import decomposition


def attach(lowering: Any, undo: ExitStack) -> None:
    """A decomposition that is there already stays, and so does one that replaces ours."""
    theirs = lowering.TORCH_TRT_DECOMPOSITIONS

    def detach(operator: Any, function: Any) -> None:
        if theirs.get(operator) is function:
            del theirs[operator]

    for operator, function in decomposition.table().items():
        theirs.setdefault(operator, function)
        undo.callback(detach, operator, function)
