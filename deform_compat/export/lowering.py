"""``lower``: replaces each deformable node of a captured graph with the decomposition."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor, fx, nn

from deform_compat.core import old_torch
from deform_compat.dispatch.functions import deform_conv2d
from deform_compat.export import decomposition
from deform_compat.export.expansion import Example, expand, is_deformable

if TYPE_CHECKING:
    from torch.export import ExportedProgram


@overload
def lower(program: fx.GraphModule, example_inputs: Sequence[object] | Tensor) -> fx.GraphModule: ...


@overload
def lower(
    program: ExportedProgram, example_inputs: Sequence[object] | Tensor | None = None
) -> ExportedProgram: ...


def lower(
    program: fx.GraphModule | ExportedProgram,
    example_inputs: Sequence[object] | Tensor | None = None,
) -> fx.GraphModule | ExportedProgram:
    """Gives a program that computes the same with standard operators for its deformable layers.

    Use it before a converter that has no deformable layer, such as ExecuTorch or coremltools. It
    needs no ``patch()``. The program that you pass stays as it is.

    Args:
        program: a ``torch.fx.GraphModule`` or a ``torch.export.ExportedProgram``.
        example_inputs: a GraphModule's arguments, as a tuple or as one tensor. A copy of the module
            runs once on them. They fix each layer's channels, dtypes and device, and any stride
            or padding that is computed. In ``[N, C, H, W]``, that leaves ``N``, ``H`` and ``W``
            free. An ExportedProgram needs none, and keeps its own dynamic dimensions.

    Returns:
        A new program of the same type, with the same inputs and outputs.

    Raises:
        TypeError: if ``program`` has another type, or if a GraphModule comes without examples.
        ValueError: if the tracer kept a ``DeformConv2d`` whole, and that layer has hooks or lies
            inside another layer that was kept whole.
        RuntimeError: if the examples do not fit a layer, or for an ExportedProgram on torch 2.1.

    Examples:
        The lowered module calls nothing of ours, and takes other sizes than the example's.

        >>> import torch, deform_compat
        >>> def layer(input, offset, weight):
        ...     return deform_compat.deform_conv2d(input, offset, weight, padding=1)
        >>> weight = torch.rand(6, 4, 3, 3)
        >>> example = (torch.rand(1, 4, 8, 8), torch.rand(1, 18, 8, 8), weight)
        >>> lowered = deform_compat.export.lower(torch.fx.symbolic_trace(layer), example)
        >>> "deform_conv2d" in lowered.code
        False
        >>> other = (torch.rand(2, 4, 5, 7), torch.rand(2, 18, 5, 7), weight)
        >>> torch.allclose(lowered(*other), layer(*other), atol=1e-5)
        True
    """
    if isinstance(program, torch.export.ExportedProgram):
        return _lower_exported(program)
    if isinstance(program, fx.GraphModule):
        return _lower_traced(program, _as_arguments(example_inputs))
    raise TypeError(
        f"lower takes a torch.fx.GraphModule or an ExportedProgram, got "
        f"{type(program).__name__}. Call torch.fx.symbolic_trace or torch.export.export first."
    )


def _lower_exported(program: ExportedProgram) -> ExportedProgram:
    if not old_torch.CAPTURES_WHOLE_GRAPHS:
        raise RuntimeError(
            f"Lowering an ExportedProgram needs torch 2.2 or later, not {torch.__version__}. "
            f"Pass torch.fx.symbolic_trace(model) and example inputs instead."
        )
    # This runs even with no node to replace: coremltools takes only the dialect that it gives.
    table = {**decomposition.table(), torch.ops.aten.alias.default: _as_view}
    lowered: ExportedProgram = program.run_decompositions(table)
    return lowered


def _as_view(tensor: Tensor) -> Tensor:
    """A slice of all of a tensor is exported as an alias, which coremltools cannot convert."""
    return tensor.view(tensor.shape)


def _as_arguments(example_inputs: object) -> tuple[object, ...]:
    if isinstance(example_inputs, Tensor):
        return (example_inputs,)
    if not isinstance(example_inputs, (tuple, list)):
        raise TypeError(
            f"example_inputs must be a tuple of the GraphModule's arguments, got "
            f"{type(example_inputs).__name__}"
        )
    return tuple(example_inputs)


def _lower_traced(module: fx.GraphModule, arguments: tuple[Any, ...]) -> fx.GraphModule:
    lowered = copy.deepcopy(module)
    examples: dict[fx.Node, Example] = {}
    with torch.no_grad():
        copies = fx.node.map_aggregate(arguments, _cloned)  # The model may write into its inputs.
        _ExampleRun(lowered, examples).run(*copies)
    lowered.load_state_dict(module.state_dict())  # The run may have moved batch statistics.
    expand(examples)
    for part in lowered.modules():
        if isinstance(part, fx.GraphModule):
            part.recompile()
    return lowered


def _cloned(value: fx.node.Argument) -> fx.node.Argument:
    return value.detach().clone() if isinstance(value, Tensor) else value


class _ExampleRun(fx.Interpreter):
    """Runs a module, and fills in an example for each deformable node, in nested graphs too."""

    def __init__(self, module: fx.GraphModule, examples: dict[fx.Node, Example]) -> None:
        for node in list(module.graph.nodes):
            if node.op == "call_module":
                _open_layer(node, module.get_submodule(node.target))
        super().__init__(module)
        self._examples = examples

    def run_node(self, n: fx.Node) -> object:
        if is_deformable(n):
            arguments, keywords = self.fetch_args_kwargs_from_env(n)
            self._examples[n] = Example(arguments, keywords)
        value = super().run_node(n)
        n.meta["is_tensor"] = isinstance(value, Tensor)  # expansion.py converts what is not.
        return value

    def call_module(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        layer = self.fetch_attr(target)
        if not isinstance(layer, fx.GraphModule):
            return super().call_module(target, args, kwargs)
        # An interpreter takes positional arguments only.
        bound = inspect.signature(layer.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        return _ExampleRun(layer, self._examples).run(*bound.args)


def _open_layer(node: fx.Node, layer: nn.Module) -> None:
    """Turns a node that calls a ``DeformConv2d`` into one that calls ``deform_conv2d``.

    A tracer may keep that layer whole, as ``create_feature_extractor`` does.
    """
    from torchvision.ops import DeformConv2d

    if isinstance(layer, fx.GraphModule):
        return  # The example run steps into it.
    has_hooks = bool(layer._forward_pre_hooks or layer._forward_hooks)
    if type(layer).forward is DeformConv2d.forward and not has_hooks:
        _call_as_function(node, layer)
    elif any(isinstance(part, DeformConv2d) for part in layer.modules()):
        raise ValueError(
            f"Cannot lower {node.target}: the tracer kept this {type(layer).__name__} whole, and "
            f"it holds a DeformConv2d with code or hooks around it. Let the tracer step into it."
        )


def _call_as_function(node: fx.Node, layer: nn.Module) -> None:
    """Does in the graph what ``DeformConv2d.forward(input, offset, mask)`` does."""
    keywords = dict(zip(("input", "offset", "mask"), node.args), **node.kwargs)
    with node.graph.inserting_before(node):
        for name in ("weight", "bias"):
            if getattr(layer, name) is not None:
                keywords[name] = node.graph.get_attr(f"{node.target}.{name}")
    for name in ("stride", "padding", "dilation"):
        keywords[name] = getattr(layer, name)
    node.op = "call_function"
    node.target = deform_conv2d
    node.args = ()
    node.kwargs = keywords
