"""Keeps a decomposition's gradients out of a trap in torch's batch norm and instance norm.

For one image on a CPU, the backward of those norms misreads a gradient that has its channels last
and was reshaped. A gather's gradient has its channels last. A saved graph can hold no hook of ours,
so the remedy is standard operators: views in the forward, which autograd answers with a copy that
has its pixels last. ``dispatch/gradient_layout.py`` does the same for the back ends' gradients.
"""

from collections.abc import Collection

import torch
from torch import Tensor, fx

from deform_compat.core.torch_state import is_capturing
from deform_compat.operators.base import CallT

_HIGHEST_RANK = 5  # Some runtimes take no tensor with more axes.


def with_safe_gradients(call: CallT, names: Collection[str]) -> CallT:
    """The same call, with a view in place of each tensor that is named."""
    if not _may_meet_the_trap(call.input):
        return call
    operator = call.operator
    tensors = []
    for name, tensor, pixel_axes in zip(operator.names, call.tensors, operator.pixel_axes):
        if tensor is not None and name in names:
            tensor = _with_pixels_last_gradient(tensor, pixel_axes)
        tensors.append(tensor)
    return call.with_tensors(tensors)


def _may_meet_the_trap(input: Tensor) -> bool:
    if is_capturing():
        # The graph may later be trained on any batch and device, unless it leaves torch.
        return not torch.onnx.is_in_onnx_export()
    return input.is_cpu and input.shape[0] == 1


def _with_pixels_last_gradient(tensor: Tensor, pixel_axes: int) -> Tensor:
    """``pixel_axes`` counts the axes of pixels or queries between the batch and the channels."""
    if pixel_axes == 0:  # The pixels are last already, so a contiguous gradient will do.
        return tensor.reshape(-1).reshape(tensor.shape)  # A flat gradient has only one layout.
    if tensor.dim() == _HIGHEST_RANK:  # The unsqueeze below needs room for one more axis.
        return _with_pixels_last_gradient(tensor.flatten(3), pixel_axes).reshape(tensor.shape)
    pixels = range(1, 1 + pixel_axes)
    channels = range(1 + pixel_axes, tensor.dim())
    pixels_last = [0, *channels, *pixels]
    back = [pixels_last.index(axis) for axis in range(tensor.dim())]
    # The backward of select fills a new contiguous tensor. A reshape would copy in the forward too.
    return tensor.permute(pixels_last).unsqueeze(0).select(0, 0).permute(back)


def drop_from_graph(graph: fx.Graph) -> None:
    """Removes each ``unsqueeze(0).select(0, 0)`` of ours from a graph that will have no backward.

    The two permutes that are left cancel out.
    """
    aten = torch.ops.aten
    for select in list(graph.nodes):
        if not _is_call(select, aten.select.int, 0, 0):
            continue
        unsqueeze = _input_of(select)
        is_before_permutes = all(user.target is aten.permute.default for user in select.users)
        if _is_call(unsqueeze, aten.unsqueeze.default, 0) and is_before_permutes:
            select.replace_all_uses_with(_input_of(unsqueeze))
            graph.erase_node(select)


def _is_call(node: fx.Node, target: object, *arguments: int) -> bool:
    """Whether the node is ``target(some_tensor, *arguments)``."""
    return node.target is target and node.args[1:] == arguments


def _input_of(node: fx.Node) -> fx.Node:
    input = node.args[0]
    assert isinstance(input, fx.Node)
    return input
