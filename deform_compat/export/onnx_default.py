"""The ONNX exporter that is built on ``torch.export``.

onnxscript gives it a ``DeformConv`` node, and does so even at opsets that have no such node.
"""

import functools
from contextlib import ExitStack
from typing import Any

from deform_compat.export import decomposition
from deform_compat.operators import safe_gradients
from deform_compat.process.modules import restore


def attach(passes: Any, undo: ExitStack) -> None:
    """Wraps the step in which the exporter decomposes what it cannot translate."""
    original = passes.decompose_with_registry
    attached = True

    @functools.wraps(original)
    def decompose_with_registry(exported_program: Any, registry: Any, *rest: Any, **kw: Any) -> Any:
        if attached:
            table = {k: v for k, v in decomposition.table().items() if _is_ours(k, registry)}
            exported_program = decomposition.decompose_program(exported_program, table)
        decomposed = original(exported_program, registry, *rest, **kw)  # a copy
        if attached:  # the program may have been exported earlier, for any use
            safe_gradients.drop_from_graph(decomposed.graph)
        return decomposed

    def detach() -> None:
        nonlocal attached
        attached = False  # in case someone else has wrapped ours since
        restore(passes, "decompose_with_registry", decompose_with_registry, original)

    passes.decompose_with_registry = decompose_with_registry
    undo.callback(detach)


def _is_ours(operator: Any, registry: Any) -> bool:
    """Whether to decompose it. A translation that the user supplied always stays."""
    translations = registry.get_decomps(operator)
    if any(translation.is_custom for translation in translations):
        return False
    return not translations or decomposition.is_wanted_in_onnx(registry.opset_version)
