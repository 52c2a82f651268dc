"""The one decomposition, in the form that decomposition tables take.

It never goes into torch's global table, which would take the operators from ``torch.compile``.
"""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor

from deform_compat.core.torch_state import constant_under_dynamo
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.dispatch.path import decomposed
from deform_compat.native import torchvision_op
from deform_compat.operators.base import AnyOperator
from deform_compat.operators.conv import CONV

Parts = tuple[AnyOperator, Sequence[Any], Sequence[Any]]  # with its tensors and its options

_FIRST_OPSET_WITH_NODE = 19

forced = ContextVar("forced", default=False)


@constant_under_dynamo
def is_forced() -> bool:
    return forced.get()


def is_wanted_in_onnx(opset: int) -> bool:
    """In place of a ``DeformConv`` node."""
    return forced.get() or opset < _FIRST_OPSET_WITH_NODE


def readers() -> dict[Any, tuple[Sequence[str], Callable[..., Parts]]]:
    """For each dispatcher operator that a graph may hold: its arguments, and what they mean."""

    def own(operator: AnyOperator, *arguments: Any) -> Parts:
        return operator, *operator.split(arguments)

    def torchvisions(*arguments: Any) -> Parts:
        given = torchvision_op.Arguments(*arguments)
        return CONV, given.tensors, given.options(fast=False)

    import torchvision  # noqa: F401 - it defines the operator

    found = {o.overload: ((*o.names, *o.options), partial(own, o)) for o in FUNCTIONS.values()}
    theirs = torchvision_op.overload(torchvision_op.FORWARD)
    return {theirs: (torchvision_op.Arguments._fields, torchvisions), **found}


def table() -> dict[Any, Callable[..., Tensor]]:
    def decomposition(read: Callable[..., Parts]) -> Callable[..., Tensor]:
        return lambda *arguments: decomposed(*read(*arguments))

    return {overload: decomposition(read) for overload, (_, read) in readers().items()}


def stand_ins(
    operator: AnyOperator, shapes: Mapping[str, Sequence[Any]], sizes: Iterable[int]
) -> dict[str, list[tuple[Any, bool]]]:
    """Each axis's size for a trace that serves any batch and image size, and whether it is free.

    The free ones come from ``sizes``. A tracer takes a size of 1 for a constant, and two equal
    sizes for one.
    """
    taken = {size for shape in shapes.values() for size in shape}
    unused = (size for size in sizes if size not in taken)
    chosen: dict[str, int] = collections.defaultdict(lambda: next(unused))
    found = {}
    for name, shape in shapes.items():
        rank, axes = len(shape), operator.free_axes.get(name, {})
        free = {axis % rank: label for axis, label in axes.items() if axis >= -rank}
        found[name] = [(chosen[free[i]] if i in free else shape[i], i in free) for i in range(rank)]
    return found


def decompose_program(program: Any, decompositions: dict[Any, Callable[..., Tensor]]) -> Any:
    """An ExportedProgram without these operators. One that has none is returned as it is."""
    graphs = [m.graph for m in program.graph_module.modules() if hasattr(m, "graph")]
    if not any(node.target in decompositions for graph in graphs for node in graph.nodes):
        return program
    return program.run_decompositions(decompositions)
