"""Puts the decomposition in the place of one node of a ``torch.fx`` graph."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.dispatch.path import decomposed
from deform_compat.export import decomposition
from deform_compat.export.decomposition import Parts
from deform_compat.operators.base import OPERATORS, AnyOperator

_LEAST_FREE_SIZE = 11  # above the decomposition's own constants, such as a voxel's 8 corners

# Other people's functions, which need not be importable. Their parameters have our names.
_FOREIGN = {
    ("torchvision.ops.deform_conv", "deform_conv2d"): "deform_conv2d",
    ("torchvision.ops.__init__", "deform_conv2d"): "deform_conv2d",
    ("dcn_v2", "dcn_v2_conv"): "deform_conv2d",
}


def is_deformable(node: fx.Node) -> bool:
    target = node.target
    return node.op == "call_function" and bool(_function_of(target) or _overload_of(target))


def _function_of(target: Any) -> AnyOperator | None:
    name: Any = (getattr(target, "__module__", None), getattr(target, "__name__", None))
    return OPERATORS[_FOREIGN[name]] if name in _FOREIGN else FUNCTIONS.get(target)


def _overload_of(target: Any) -> Any:
    return next((o for o in decomposition.readers() if target in (o, o.overloadpacket)), None)


def expand(calls: dict[fx.Node, tuple[Sequence[Any], dict[str, Any]]]) -> None:
    """Each node comes with the positional and keyword values that it got in an example run."""
    pieces: dict[str, fx.Graph] = {}  # tracing takes a second or two, and models repeat a layer
    for node, (positional, keywords) in calls.items():
        operator, tensors, options = _parts(node.target, positional, keywords)
        _, sources, _ = _parts(node.target, node.args, node.kwargs)
        given = {k: t for k, t in zip(operator.names, tensors) if t is not None}
        key = repr((operator, options, [(k, t.shape, t.dtype, t.device) for k, t in given.items()]))
        if key not in pieces:
            pieces[key] = _trace(operator, given, options)
        _replace(node, pieces[key], [(s, t) for s, t in zip(sources, tensors) if t is not None])


def _replace(node: fx.Node, piece: fx.Graph, sources: Sequence[tuple[Any, Tensor]]) -> None:
    inputs = [n for n in piece.nodes if n.op == "placeholder"]
    with node.graph.inserting_before(node):
        nodes = [_as_node(node.graph, *source) for source in sources]
        output: Any = node.graph.graph_copy(piece, dict(zip(inputs, nodes)))
    node.replace_all_uses_with(output)
    node.graph.erase_node(node)


def _as_node(graph: fx.Graph, source: Any, like: Tensor) -> fx.Node:
    """A tensor of sizes may have been given as a list."""
    if isinstance(source, fx.Node) and source.meta.get("is_tensor", True):
        return source
    return graph.call_function(torch.as_tensor, (source,), {"device": like.device})


def _parts(target: Any, positional: Sequence[Any], keywords: Any) -> Parts:
    if operator := _function_of(target):
        bound = inspect.signature(target).bind(*positional, **keywords)
        bound.apply_defaults()
        return operator, *operator.bind(bound.arguments)
    overload = _overload_of(target)
    names, read = decomposition.readers()[overload]
    return read(*positional, *[keywords[name] for name in names[len(positional) :]])


def _unrelated_sizes(shapes: Iterable[Sequence[int]]) -> Iterator[int]:
    """Primes that divide no size. torch 2.1 fixes a free size that equals the taps, for example."""
    product = math.prod(size for shape in shapes for size in shape if size)
    for size in itertools.count(_LEAST_FREE_SIZE):
        if product % size and all(size % factor for factor in range(2, size)):
            yield size


def _trace(operator: AnyOperator, given: dict[str, Tensor], options: Sequence[Any]) -> fx.Graph:
    """ATen nodes that take the given tensors, at any batch, height, width and strides."""
    from torch._decomp import core_aten_decompositions
    from torch.fx.experimental.proxy_tensor import make_fx

    shapes = {name: tensor.shape for name, tensor in given.items()}
    axes = decomposition.stand_ins(operator, shapes, _unrelated_sizes(shapes.values()))

    def traced(*tensors: Tensor) -> Tensor:
        dense = {}
        for name, tensor in zip(given, tensors):
            for axis, (_, free) in enumerate(axes[name]):
                if not free:
                    int(tensor.shape[axis])  # asking for a size makes it a constant
            # The graph's views are only valid for the layout that they were traced with.
            dense[name] = tensor.clone(memory_format=torch.contiguous_format)
        ordered = operator.tensors_type(*[dense.get(name) for name in operator.names])
        return decomposed(operator, ordered, options, sizes=False)

    aten = torch.ops.aten
    core = {**core_aten_decompositions(), aten._unsafe_view.default: aten.view.default}
    examples = [t.new_empty([size for size, _ in axes[name]]) for name, t in given.items()]
    with torch.no_grad():
        graph: fx.Graph = make_fx(traced, core, "symbolic")(*examples).graph
    graph.eliminate_dead_code()
    for node in graph.nodes:
        node.meta.clear()  # it describes our stand-in sizes, not the user's
    return graph
