"""``deform_aggregate``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Union

from torch import Tensor

from deform_compat.core.arguments import as_pair, check_tensors
from deform_compat.core.torch_state import (
    is_autocast_enabled,
    is_plain_eager,
    is_tracing,
    needs_differentiable_form,
    tracing_suspended,
)
from deform_compat.core.validation import aggregate_call, make_window
from deform_compat.dispatch.aggregate_operator import captured
from deform_compat.dispatch.autocast import cast_coordinates
from deform_compat.dispatch.execute import execute, execute_differentiable, needs_grad
from deform_compat.dispatch.fx_leaf import find_tracer, leaf

IntOrPair = Union[int, Sequence[int]]
_OPTIONS = (
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "groups",
    "offset_scale",
    "remove_center",
)


def deform_aggregate(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    *,
    kernel_size: IntOrPair,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """The DCNv3 and DCNv4 operator: a masked sum of deformed samples, with no weight.

    Args:
        input: ``[N, H, W, groups * D]``.
        offset: ``[N, Ho, Wo, groups * taps * 2]``, an (x, y) pair for each tap.
            Taps run down each kernel column in turn.
        mask: ``[N, Ho, Wo, groups * taps]``. No softmax is applied.
        kernel_size: an integer or (height, width), as are stride, padding and dilation.
        offset_scale: multiplies each sample's distance from the window's centre.
        remove_center: leaves out the central tap.

    Returns:
        ``[N, Ho, Wo, groups * D]``.
    """
    tensors: tuple[Any, Any, Any] = (input, offset, mask)
    options = (kernel_size, stride, padding, dilation, groups, offset_scale, remove_center)
    tracer = find_tracer(tensors + options)
    if tracer is not None:
        return leaf(tracer, deform_aggregate, *tensors, **dict(zip(_OPTIONS, options)))
    check_tensors(("input", "offset", "mask"), tensors)
    if is_autocast_enabled(input.device.type):
        tensors = (input, cast_coordinates(offset, input), cast_coordinates(mask, input))
    plain = is_plain_eager(tensors)
    window = make_window(as_pair("kernel_size", kernel_size, 1), stride, padding, dilation)
    if not plain and is_tracing():
        with tracing_suspended():
            call = aggregate_call(*tensors, window, groups, offset_scale, remove_center)
    else:
        call = aggregate_call(*tensors, window, groups, offset_scale, remove_center, sizes=plain)
    if needs_differentiable_form(tensors):
        return execute_differentiable(call)
    return execute(call._replace(training=needs_grad(tensors))) if plain else captured(call)


deform_aggregate.__module__ = "deform_compat"
