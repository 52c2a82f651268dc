"""Hooks the ONNX exporter that is built on ``torch.export`` (``dynamo=True``).

onnxscript translates torchvision's operator into a ``DeformConv`` node, even at opsets that have no
such node. So we decompose the operator before the exporter comes to translate it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from deform_compat.export import decomposition
from deform_compat.export.wrapping import wrap
from deform_compat.operators import safe_gradients

if TYPE_CHECKING:
    from torch._ops import OperatorBase
    from torch.export import ExportedProgram
    from torch.onnx._internal.exporter._registration import ONNXRegistry


def attach(passes: Any, undo: ExitStack) -> None:
    """Wraps the step in which the exporter decomposes what it cannot translate."""
    wrap(passes, "decompose_with_registry", _decompose, undo)


def _decompose(
    original: Callable[..., ExportedProgram],
    exported_program: ExportedProgram,
    registry: ONNXRegistry,
    *args: object,
    **kwargs: object,
) -> ExportedProgram:
    with_ours = _with_our_decompositions(exported_program, registry)
    decomposed = original(with_ours, registry, *args, **kwargs)
    # A program that was exported earlier is ready for a backward, which ONNX never runs. The step
    # gave us a copy, so the user's program is not changed.
    safe_gradients.drop_from_graph(decomposed.graph)
    return decomposed


def _with_our_decompositions(program: ExportedProgram, registry: ONNXRegistry) -> ExportedProgram:
    """A program with nothing to decompose is returned as it is."""
    table = {
        overload: function
        for overload, function in decomposition.table().items()
        if _must_decompose(overload, registry)
    }
    graphs = [part.graph for part in program.graph_module.modules() if hasattr(part, "graph")]
    if any(node.target in table for graph in graphs for node in graph.nodes):
        program = program.run_decompositions(table)
    return program


def _must_decompose(overload: OperatorBase, registry: ONNXRegistry) -> bool:
    translations = registry.get_decomps(overload)
    if not translations:
        return True
    if any(translation.is_custom for translation in translations):
        return False  # The user's own translation always stays.
    return decomposition.is_wanted_in_onnx(registry.opset_version)
