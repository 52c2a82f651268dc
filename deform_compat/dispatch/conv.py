"""``deform_conv2d`` and ``explain``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Union

import torch  # noqa: F401 - torch 2.1 looks up the scriptable twin's names in this module
from torch import Tensor

from deform_compat.core import settings
from deform_compat.core.torch_state import needs_differentiable_form
from deform_compat.dispatch import scriptable
from deform_compat.dispatch.capture import as_operator
from deform_compat.dispatch.conv_request import ConvRequest, conv_request
from deform_compat.dispatch.execute import execute, execute_differentiable
from deform_compat.dispatch.fx_leaf import find_tracer, leaf
from deform_compat.dispatch.routing import Route, choose, choose_differentiable
from deform_compat.native import stock

IntOrPair = Union[int, Sequence[int]]


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = (1, 1),
    padding: IntOrPair | str = (0, 0),
    dilation: IntOrPair = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """``torchvision.ops.deform_conv2d``, on any device.

    Args:
        input: ``[N, C, H, W]``, or ``[C, H, W]`` with an unbatched offset and mask.
        offset: ``[N, 2 * offset_groups * kh * kw, Ho, Wo]``, a (y, x) pair for each tap.
        weight: ``[O, C / groups, kh, kw]``.
        bias: ``[O]``.
        stride: an integer or (height, width).
        padding: the same, or ``"same"`` or ``"valid"``.
        dilation: an integer or (height, width).
        mask: ``[N, offset_groups * kh * kw, Ho, Wo]``, a factor for each sample.

    Returns:
        ``[N, O, Ho, Wo]``.
    """
    arguments = (input, offset, weight, bias, stride, padding, dilation, mask)
    tracer = find_tracer(arguments)
    if tracer is not None:
        return leaf(tracer, deform_conv2d, *arguments)
    tensors = (input, offset, weight, bias, mask)
    return convolve(conv_request(tensors, stride, padding, dilation, settings.current.fast))


def convolve(request: ConvRequest) -> Tensor:
    call = request.call
    if needs_differentiable_form((call.input, call.offset, call.weight, call.bias, call.mask)):
        return request.finish(execute_differentiable(call))
    return request.finish(execute(call) if request.plain else as_operator(call))


def explain(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = (1, 1),
    padding: IntOrPair | str = (0, 0),
    dilation: IntOrPair = (1, 1),
    mask: Tensor | None = None,
) -> Route:
    """The route that ``deform_conv2d`` would take now, without running the convolution.

    ``.backend`` names the back end. ``.declined`` maps each one ahead of it to its reasons.
    """
    active = settings.current
    tensors = (input, offset, weight, bias, mask)
    call = conv_request(tensors, stride, padding, dilation, active.fast).call
    chooser = choose_differentiable if needs_differentiable_form(call.tensors) else choose
    return chooser(call, active.backend)


def _prepare_scriptable() -> Callable[..., Tensor]:
    stock.import_error()
    return scriptable.deform_conv2d


deform_conv2d.__prepare_scriptable__ = _prepare_scriptable  # type: ignore[attr-defined]
# Pickles and torch.fx graphs name functions by module, so give them the public one.
deform_conv2d.__module__ = explain.__module__ = "deform_compat"
