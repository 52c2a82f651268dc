"""Keeps a decomposition's gradients out of a trap in torch's batch norm and instance norm.

For one image on a CPU, their backward misreads a gradient that has its channels last and was
reshaped. A gather's gradient has its channels last. A saved graph can hold no hook of ours, so the
remedy is standard operators: views in the forward, which autograd answers with a copy that has its
pixels last. ``dispatch/gradient_layout.py`` does the same for the back ends' gradients.
"""

from collections.abc import Collection

import torch
from torch import Tensor, fx

from deform_compat.core.torch_state import is_capturing
from deform_compat.operators.base import CallT

_HIGHEST_RANK = 5  # that every runtime takes


def with_safe_gradients(call: CallT, names: Collection[str]) -> CallT:
    """The same call, with a view of each tensor that is named."""
    if not _may_meet_the_trap(call.input):
        return call
    operator = call.operator
    return call.with_tensors(
        [
            _with_pixels_last_gradient(tensor, axes) if name in names else tensor
            for name, tensor, axes in zip(operator.names, call.tensors, operator.pixel_axes)
        ]
    )


def _may_meet_the_trap(input: Tensor) -> bool:
    if is_capturing():
        # The graph may later be trained on any batch and device, unless it leaves torch.
        return not torch.onnx.is_in_onnx_export()
    return input.is_cpu and input.shape[0] == 1


def _with_pixels_last_gradient(tensor: Tensor, pixel_axes: int) -> Tensor:
    """So many axes after the batch's count pixels or queries. With none, they are last already."""
    if not pixel_axes:
        return tensor.reshape(-1).reshape(tensor.shape)  # a flat gradient has only one layout
    if tensor.dim() == _HIGHEST_RANK:  # make room for one more axis
        return _with_pixels_last_gradient(tensor.flatten(3), pixel_axes).reshape(tensor.shape)
    order = [0, *range(1 + pixel_axes, tensor.dim()), *range(1, 1 + pixel_axes)]
    back = [order.index(axis) for axis in range(tensor.dim())]
    # Here a reshape would copy in the forward too. select's backward fills a new tensor.
    return tensor.permute(order).unsqueeze(0).select(0, 0).permute(back)


def drop_from_graph(graph: fx.Graph) -> None:
    """For a graph that has no backward to come. The two permutes that are left cancel out."""
    aten = torch.ops.aten
    for select in list(graph.nodes):
        if select.target is not aten.select.int or select.args[1:] != (0, 0):
            continue
        wider = select.args[0]
        is_pair = wider.target is aten.unsqueeze.default and wider.args[1] == 0
        if is_pair and all(user.target is aten.permute.default for user in select.users):
            select.replace_all_uses_with(wider.args[0])
            graph.erase_node(select)
