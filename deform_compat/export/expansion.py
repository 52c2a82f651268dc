"""Puts the decomposition in the place of each deformable node of a ``torch.fx`` graph."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.export.decomposition import decomposed
from deform_compat.export.node_calls import NodeCall, Target, node_call, targets
from deform_compat.export.stand_ins import stand_in_sizes
from deform_compat.operators.base import AnyOperator
from deform_compat.operators.conv import CONV

# This is above the decomposition's own constants, such as a voxel's 8 corners.
_LEAST_STAND_IN = 11

# Other people's functions whose parameters have our names. They need not be importable.
_FOREIGN_FUNCTIONS = {
    "torchvision.ops.deform_conv.deform_conv2d": CONV,
    "torchvision.ops.__init__.deform_conv2d": CONV,
    "dcn_v2.dcn_v2_conv": CONV,
}


class Example(NamedTuple):
    """The values that a node got in a run of its graph."""

    arguments: Sequence[object]
    keywords: Mapping[str, object]


def is_deformable(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    return _operator_of(node.target) is not None or _target_of(node.target) is not None


def expand(examples: Mapping[fx.Node, Example]) -> None:
    """Replaces each of these deformable nodes, in its own graph."""
    traces: dict[str, fx.Graph] = {}  # Tracing takes a second or two, and models repeat a layer.
    for node, example in examples.items():
        call: NodeCall[Tensor] = _read(node.target, example.arguments, example.keywords)
        sources = _read(node.target, node.args, node.kwargs).tensors
        key = _description_of(call)
        if key not in traces:
            traces[key] = _trace(call)
        with node.graph.inserting_before(node):
            inputs = [
                _as_node(node.graph, sources[name], tensor.device)
                for name, tensor in call.tensors.items()
            ]
        _replace(node, traces[key], inputs)


# Reading a node.


def _operator_of(function: Any) -> AnyOperator | None:
    """For a node that calls a Python function."""
    module = getattr(function, "__module__", None)
    name = getattr(function, "__name__", None)
    foreign = _FOREIGN_FUNCTIONS.get(f"{module}.{name}")
    return FUNCTIONS.get(function) if foreign is None else foreign


def _target_of(function: object) -> Target | None:
    """For a node that calls into ``torch.ops``, with or without ``.default``."""
    for target in targets():
        if function in (target.overload, target.overload.overloadpacket):
            return target
    return None


def _read(
    function: Any, arguments: Sequence[object], keywords: Mapping[str, object]
) -> NodeCall[Any]:
    """Takes a deformable node's own arguments, or the values that they had in a run."""
    operator = _operator_of(function)
    if operator is not None:
        bound = inspect.signature(function).bind(*arguments, **keywords)
        bound.apply_defaults()
        tensors, options = operator.bind(bound.arguments)
        return node_call(operator, tensors, options)
    target = _target_of(function)
    assert target is not None
    named = dict(zip(target.parameters, arguments), **keywords)
    return target.read([named[name] for name in target.parameters])


def _description_of(call: NodeCall[Tensor]) -> str:
    """It is equal for calls that can share a trace. It is text because options may be lists."""
    tensors = [
        (name, tensor.shape, tensor.dtype, tensor.device) for name, tensor in call.tensors.items()
    ]
    return repr((call.operator.name, call.options, tensors))


# Tracing the decomposition.


def _trace(call: NodeCall[Tensor]) -> fx.Graph:
    """ATen nodes that take the call's tensors, at any batch, image size and strides."""
    from torch.fx.experimental.proxy_tensor import make_fx

    shapes = {name: tensor.shape for name, tensor in call.tensors.items()}
    stand_ins = stand_in_sizes(call.operator, shapes, _unrelated_primes(shapes.values()))

    def traced(*tensors: Tensor) -> Tensor:
        dense = {}
        for name, tensor in zip(call.tensors, tensors):
            for axis in range(tensor.dim()):
                if axis not in stand_ins[name]:
                    int(tensor.shape[axis])  # Asking for a size makes it a constant of the graph.
            # The graph's views are only valid for the layout that they were traced with.
            dense[name] = tensor.clone(memory_format=torch.contiguous_format)
        return decomposed(NodeCall(call.operator, dense, call.options), check_sizes=False)

    examples = []
    for name, tensor in call.tensors.items():
        shape = [stand_ins[name].get(axis, size) for axis, size in enumerate(tensor.shape)]
        examples.append(tensor.new_empty(shape))
    with torch.no_grad():
        graph: fx.Graph = make_fx(traced, _into_core_aten(), "symbolic")(*examples).graph
    graph.eliminate_dead_code()
    for node in graph.nodes:
        node.meta.clear()  # It describes our stand-in sizes, and not the user's.
    return graph


def _into_core_aten() -> dict[Any, Callable[..., Tensor]]:
    """torch's table of decompositions that leave only the operators which all converters know."""
    from torch._decomp import core_aten_decompositions

    aten = torch.ops.aten
    return {**core_aten_decompositions(), aten._unsafe_view.default: aten.view.default}


def _unrelated_primes(shapes: Iterable[Sequence[int]]) -> Iterator[int]:
    """Primes that divide none of the sizes, so that no stand-in equals a fixed quantity.

    torch 2.1 would fix a free size that happened to equal the number of taps, for example.
    """
    product = math.prod(size for shape in shapes for size in shape if size != 0)
    for candidate in itertools.count(_LEAST_STAND_IN):
        is_prime = all(candidate % factor != 0 for factor in range(2, candidate))
        if is_prime and product % candidate != 0:
            yield candidate


# Changing the graph.


def _as_node(graph: fx.Graph, source: fx.node.Argument, device: torch.device) -> fx.Node:
    """A node that gives ``source`` as a tensor. Attention's sizes may have come as a list."""
    if isinstance(source, fx.Node) and source.meta.get("is_tensor", True):  # See lowering.py.
        return source
    return graph.call_function(torch.as_tensor, (source,), {"device": device})


def _replace(node: fx.Node, trace: fx.Graph, inputs: Sequence[fx.Node]) -> None:
    placeholders = [traced for traced in trace.nodes if traced.op == "placeholder"]
    with node.graph.inserting_before(node):
        output = node.graph.graph_copy(trace, dict(zip(placeholders, inputs)))
    assert isinstance(output, fx.Node)
    node.replace_all_uses_with(output)
    node.graph.erase_node(node)
