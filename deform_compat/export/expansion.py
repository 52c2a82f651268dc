"""Puts the decomposition in the place of one node of a ``torch.fx`` graph."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from deform_compat.dispatch.aggregate import deform_aggregate
from deform_compat.export import decomposition

Arguments = dict[str, Any]

# By module and name, since the last two need not be importable. Their parameters have our names.
_CONV_FUNCTIONS = {
    ("deform_compat", "deform_conv2d"),
    ("torchvision.ops.deform_conv", "deform_conv2d"),
    ("dcn_v2", "dcn_v2_conv"),
}
_MAPS = ("input", "offset", "mask")


def is_deformable(node: fx.Node) -> bool:
    name = (getattr(node.target, "__module__", None), getattr(node.target, "__name__", None))
    return node.op == "call_function" and (
        node.target is deform_aggregate or name in _CONV_FUNCTIONS or _is_conv_operator(node.target)
    )


def _is_conv_operator(target: Any) -> bool:
    overload = decomposition.conv_overload()
    return target is overload or target is overload.overloadpacket


def expand(calls: dict[fx.Node, tuple[Sequence[Any], Arguments]]) -> None:
    """Each node comes with the positional and keyword values that it got in an example run."""
    pieces: dict[str, fx.Graph] = {}  # tracing takes a second or two, and models repeat a layer
    for node, (positional, keywords) in calls.items():
        values = _by_name(node.target, positional, keywords)
        names = [k for k in (*_MAPS, "weight", "bias") if isinstance(values.get(k), Tensor)]
        if not values.get("use_mask", True):
            names.remove("mask")
        kinds = {k: (values[k].shape, values[k].dtype, values[k].device) for k in names}
        key = repr((node.target, {**values, **kinds}))
        if key not in pieces:
            pieces[key] = _trace(node.target, values, names)
        _replace(node, pieces[key], names)


def _replace(node: fx.Node, piece: fx.Graph, names: Sequence[str]) -> None:
    sources = _by_name(node.target, node.args, node.kwargs)
    inputs = [n for n in piece.nodes if n.op == "placeholder"]
    with node.graph.inserting_before(node):
        output: Any = node.graph.graph_copy(piece, {n: sources[k] for n, k in zip(inputs, names)})
    node.replace_all_uses_with(output)
    node.graph.erase_node(node)


def _by_name(target: Any, positional: Sequence[Any], keywords: Any) -> Arguments:
    if _is_conv_operator(target):
        names = [argument.name for argument in decomposition.conv_overload()._schema.arguments]
        return {**dict(zip(names, positional)), **{k: keywords[k] for k in names if k in keywords}}
    bound = inspect.signature(target).bind(*positional, **keywords)
    bound.apply_defaults()
    return bound.arguments


def _decomposed(target: Any, named: Arguments) -> Any:
    if target is deform_aggregate:
        return deform_aggregate(**named)  # it decomposes itself when it is traced
    if _is_conv_operator(target):
        return decomposition.conv_operator(*named.values())
    tensors = [named[name] for name in ("input", "offset", "weight", "bias", "mask")]
    return decomposition.conv(tensors, named["stride"], named["padding"], named["dilation"])


def _trace(target: Any, values: Arguments, names: Sequence[str]) -> fx.Graph:
    """Core ATen nodes that take the named tensors, at any batch, height, width and strides."""
    from torch._decomp import core_aten_decompositions
    from torch.fx.experimental.proxy_tensor import make_fx

    examples, free_axes = _examples(
        {name: values[name] for name in names}, target is deform_aggregate
    )

    def traced(*tensors: Tensor) -> Any:
        for tensor, free in zip(tensors, free_axes):
            for axis in set(range(tensor.dim())) - set(free):
                int(tensor.shape[axis])  # asking for a size makes it a constant
        # The graph's views are only valid for the layout that they were traced with.
        dense = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        return _decomposed(target, {**values, **dict(zip(names, dense))})

    aten = torch.ops.aten
    core = {**core_aten_decompositions(), aten._unsafe_view.default: aten.view.default}
    with torch.no_grad():
        module = make_fx(traced, core, "symbolic")(*examples)
    graph: fx.Graph = module.graph
    graph.eliminate_dead_code()
    for node in graph.nodes:
        node.meta.clear()  # it describes our stand-in sizes, not the user's
    return graph


def _examples(
    tensors: dict[str, Tensor], channels_last: bool
) -> tuple[list[Tensor], list[list[int]]]:
    """Stand-ins for the tensors, and the axes that hold their batch, height and width.

    The tracer takes a size of 1 for a constant, and two equal sizes for one.
    """
    taken = {size for tensor in tensors.values() for size in tensor.shape}
    unused = (size for size in itertools.count(2) if size not in taken)
    batch, height, width, rows, columns = itertools.islice(unused, 5)
    examples, free_axes = [], []
    for name, tensor in tensors.items():
        sizes: dict[int, int] = {}
        if name in _MAPS:
            top = 1 if channels_last else tensor.dim() - 2
            sizes[top], sizes[top + 1] = (height, width) if name == "input" else (rows, columns)
            if tensor.dim() == 4:
                sizes[0] = batch
        examples.append(tensor.new_empty([sizes.get(*pair) for pair in enumerate(tensor.shape)]))
        free_axes.append(list(sizes))
    return examples, free_axes
