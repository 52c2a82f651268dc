"""``lower``: replaces each deformable node of a captured graph with the decomposition."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from deform_compat.core import old_torch
from deform_compat.dispatch.functions import deform_conv2d
from deform_compat.export import decomposition
from deform_compat.export.expansion import expand, is_deformable

Program = TypeVar("Program")


def lower(program: Program, example_inputs: Sequence[Any] | Tensor | None = None) -> Program:
    """A program that computes the same with standard operators for its deformable layers.

    Its other nodes stay as they are, and so does the program that was passed in.

    Args:
        program: a ``torch.fx.GraphModule`` or a ``torch.export.ExportedProgram``.
        example_inputs: a GraphModule's arguments. They fix channels, dtypes and the device;
            batch, height and width stay free. An ExportedProgram needs none.
    """
    lowered: Any
    if isinstance(program, torch.export.ExportedProgram):
        if not old_torch.CAPTURES_WHOLE_GRAPHS:
            raise RuntimeError(
                f"Lowering an ExportedProgram needs torch 2.2 or later, not {torch.__version__}. "
                f"Pass torch.fx.symbolic_trace(model) and example inputs instead."
            )
        # Even with no node to replace: coremltools takes only the dialect that this gives.
        lowered = program.run_decompositions(decomposition.table())
    elif isinstance(program, fx.GraphModule):
        lowered = _lower_copy(program, _as_arguments(example_inputs))
    else:
        raise TypeError(
            f"lower takes a torch.fx.GraphModule or an ExportedProgram, got "
            f"{type(program).__name__}. Call torch.fx.symbolic_trace or torch.export.export first."
        )
    return lowered  # type: ignore[no-any-return]


def _as_arguments(example_inputs: Any) -> tuple[Any, ...]:
    if isinstance(example_inputs, Tensor):
        return (example_inputs,)
    if not isinstance(example_inputs, (tuple, list)):
        raise TypeError(
            f"example_inputs must be a tuple of the GraphModule's arguments, got "
            f"{type(example_inputs).__name__}"
        )
    return tuple(example_inputs)


def _lower_copy(module: fx.GraphModule, arguments: tuple[Any, ...]) -> fx.GraphModule:
    lowered = copy.deepcopy(module)
    found: dict[fx.Node, Any] = {}
    with torch.no_grad():
        _ExampleRun(lowered, found).run(*fx.node.map_aggregate(arguments, _cloned))
    lowered.load_state_dict(module.state_dict())  # the run may have moved batch statistics
    expand(found)
    for part in lowered.modules():
        if isinstance(part, fx.GraphModule):
            part.recompile()
    return lowered


def _cloned(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


class _ExampleRun(fx.Interpreter):
    """Notes the arguments of each deformable node, in nested graphs too."""

    def __init__(self, module: fx.GraphModule, found: dict[fx.Node, Any]) -> None:
        for node in list(module.graph.nodes):
            if node.op == "call_module":
                _open_layer(node, module.get_submodule(node.target))
        super().__init__(module)
        self._found = found

    def run_node(self, n: fx.Node) -> Any:
        if is_deformable(n):
            self._found[n] = self.fetch_args_kwargs_from_env(n)
        value = super().run_node(n)
        n.meta["is_tensor"] = isinstance(value, Tensor)
        return value

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        layer = self.fetch_attr(target)
        if not isinstance(layer, fx.GraphModule):
            return super().call_module(target, args, kwargs)
        bound = inspect.signature(layer.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        return _ExampleRun(layer, self._found).run(*bound.args)


def _has_hooks(layer: Any) -> bool:
    with layer.register_forward_pre_hook(print) as before:
        with layer.register_forward_hook(print) as after:
            return len(before.hooks_dict_ref()) + len(after.hooks_dict_ref()) > 2


def _open_layer(node: fx.Node, layer: Any) -> None:
    """A tracer may keep ``DeformConv2d`` whole, as ``create_feature_extractor`` does."""
    from torchvision.ops import DeformConv2d

    if isinstance(layer, fx.GraphModule):
        return
    if type(layer).forward is DeformConv2d.forward and not _has_hooks(layer):
        tensors = {**dict(zip(("input", "offset", "mask"), node.args)), **node.kwargs}
        with node.graph.inserting_before(node):
            for name in ("weight", "bias"):
                if getattr(layer, name) is not None:
                    tensors[name] = node.graph.get_attr(f"{node.target}.{name}")
        window = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
        node.op, node.target = "call_function", deform_conv2d
        node.args, node.kwargs = (), {**tensors, **window}
    elif any(isinstance(part, DeformConv2d) for part in layer.modules()):
        raise ValueError(
            f"Cannot lower {node.target}: the tracer kept this {type(layer).__name__} whole, and "
            f"it holds a DeformConv2d with code or hooks around it. Let the tracer step into it."
        )
