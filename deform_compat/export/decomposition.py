"""The operators' decompositions as exporters take them.

They never go into torch's global table, because ``torch.compile`` would then use them in place of
our kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from deform_compat.dispatch import path
from deform_compat.dispatch.export_choices import is_forced
from deform_compat.export.node_calls import NodeCall, Target, targets

if TYPE_CHECKING:
    from torch._ops import OperatorBase

    Table = dict[OperatorBase, Callable[..., Tensor]]

_FIRST_OPSET_WITH_DEFORM_CONV = 19


def is_wanted_in_onnx(opset: int) -> bool:
    """Whether an ONNX file is to hold the decomposition in place of a ``DeformConv`` node."""
    return is_forced() or opset < _FIRST_OPSET_WITH_DEFORM_CONV


def decomposed(call: NodeCall[Tensor], check_sizes: bool) -> Tensor:
    """The call's output, from standard operators. Stand-in sizes would fail ``check_sizes``."""
    tensors = call.operator.tensors_type(*call.all_tensors())
    return path.decomposed(call.operator, tensors, call.options, sizes=check_sizes)


def table() -> Table:
    """A decomposition for each dispatcher operator that a graph may hold."""
    return {target.overload: _decomposition_of(target) for target in targets()}


def _decomposition_of(target: Target) -> Callable[..., Tensor]:
    def decomposition(*arguments: object) -> Tensor:
        return decomposed(target.read(arguments), check_sizes=True)

    return decomposition
