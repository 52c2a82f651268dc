"""The one decomposition, in the form that decomposition tables take.

It never goes into torch's global table, which would take the operators from ``torch.compile``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.dispatch import aggregate_operator
from deform_compat.dispatch.conv_request import conv_request
from deform_compat.dispatch.execute import decomposed


def conv_overload() -> Any:
    import torchvision  # noqa: F401 - it defines the operator

    return torch.ops.torchvision.deform_conv2d.default


def table() -> dict[Any, Callable[..., Tensor]]:
    return {
        conv_overload(): conv_operator,
        aggregate_operator.FORWARD: aggregate_operator.decomposition,
    }


def conv(tensors: Sequence[Any], stride: Any, padding: Any, dilation: Any) -> Tensor:
    """``tensors`` are input, offset, weight, bias and mask."""
    # The edge rule changes no output, and this one needs no second copy of the image.
    request = conv_request(tuple(tensors), stride, padding, dilation, fast=False, zero_edge=True)
    return request.finish(decomposed(request.call))


def conv_operator(*arguments: Any) -> Tensor:
    input, weight, offset, mask, bias = arguments[:5]
    tensors = (input, offset, weight, bias, mask if arguments[13] else None)
    return conv(tensors, arguments[5:7], arguments[7:9], arguments[9:11])


def decompose_program(program: Any, decompositions: dict[Any, Callable[..., Tensor]]) -> Any:
    """An ExportedProgram without these operators. One that has none is returned as it is."""
    graphs = [m.graph for m in program.graph_module.modules() if hasattr(m, "graph")]
    if not any(node.target in decompositions for graph in graphs for node in graph.nodes):
        return program
    return program.run_decompositions(decompositions)
