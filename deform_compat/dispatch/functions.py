"""The public functions. Each packs its arguments into its operator's records, for path.py."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch  # noqa: F401 - torch 2.1 looks up the scriptable twin's names in this module
from torch import Tensor

from deform_compat.core import old_torch
from deform_compat.core.torch_state import hidden_from_dynamo
from deform_compat.dispatch.library import define
from deform_compat.dispatch.path import fx_leaf, run
from deform_compat.native import scriptable, torchvision_op
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.aggregate.call import AggregateOptions, AggregateTensors
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.call import AttentionOptions, AttentionTensors
from deform_compat.operators.attention.levels import as_tensor
from deform_compat.operators.attention.normalize import flat_if_free
from deform_compat.operators.base import AnyOperator
from deform_compat.operators.conv import CONV, CONV1D, CONV3D
from deform_compat.operators.conv.call import ConvOptions, ConvTensors
from deform_compat.operators.window import IntOrSizes
from deform_compat.settings import state

_Function = TypeVar("_Function", bound=Callable[..., Tensor])

FUNCTIONS: dict[Callable[..., Tensor], AnyOperator] = {}  # Each public function's operator.

_run_hidden = hidden_from_dynamo(run)


def public(operator: AnyOperator) -> Callable[[_Function], _Function]:
    """Marks the operator's function, and defines its dispatcher operators."""

    def register(function: _Function) -> _Function:
        define(operator)
        FUNCTIONS[function] = operator
        return function

    return register


@public(CONV)
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrSizes = (1, 1),
    padding: IntOrSizes | str = (0, 0),
    dilation: IntOrSizes = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """``torchvision.ops.deform_conv2d``, on any device.

    It is a convolution in which each tap of the kernel reads the image at a place of its own, moved
    by an offset. A place between pixels is interpolated, and one outside the image reads zero.
    The numbers of ``groups`` and ``offset_groups`` follow from the shapes.

    Args:
        input: ``[N, C, H, W]``, or ``[C, H, W]`` with an unbatched offset and mask.
        offset: ``[N, 2 * offset_groups * kh * kw, Ho, Wo]``, a (y, x) pair in pixels for each tap.
        weight: ``[O, C / groups, kh, kw]``.
        bias: ``[O]``.
        stride: an integer or (height, width).
        padding: the same, or ``"same"`` or ``"valid"``.
        dilation: an integer or (height, width).
        mask: ``[N, offset_groups * kh * kw, Ho, Wo]``, a factor for each sample.

    Returns:
        A contiguous ``[N, O, Ho, Wo]``, where ``Ho`` and ``Wo`` are what ``conv2d`` would give.

    Raises:
        RuntimeError: if shapes, dtypes or devices do not fit, if a size is past a limit, or if no
            back end can run the call. No kernel has run by then.

    Examples:
        With no offsets, it is an ordinary convolution.

        >>> import torch, deform_compat
        >>> input, weight = torch.rand(1, 4, 8, 8), torch.rand(6, 4, 3, 3)
        >>> offset = torch.zeros(1, 2 * 3 * 3, 8, 8)
        >>> output = deform_compat.deform_conv2d(input, offset, weight, padding=1)
        >>> output.shape
        torch.Size([1, 6, 8, 8])
        >>> torch.allclose(output, torch.conv2d(input, weight, padding=1))
        True
    """
    node = fx_leaf(deform_conv2d, input, offset, weight, bias, stride, padding, dilation, mask)
    if node is not None:
        return node
    options = ConvOptions(stride, padding, dilation, zero_edge=False, fast=state.settings.fast)
    tensors = ConvTensors(input, offset, weight, bias, mask)
    if not old_torch.CAPTURES_WHOLE_GRAPHS and state.installed:
        # That torch.compile breaks its graph at torchvision's operator in any case. It must do so
        # here already, since with dynamic=True it fails inside validation.
        return _run_hidden(CONV, tensors, options)
    return run(CONV, tensors, options)


@public(AGGREGATE)
def deform_aggregate(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    *,
    kernel_size: IntOrSizes,
    stride: IntOrSizes = 1,
    padding: IntOrSizes = 0,
    dilation: IntOrSizes = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """The DCNv3 and DCNv4 operator: a masked sum of deformed samples, with no weight.

    Args:
        input: ``[N, H, W, groups * D]``.
        offset: ``[N, Ho, Wo, groups * taps * 2]``, an (x, y) pair in pixels for each tap.
            Taps run down each kernel column in turn.
        mask: ``[N, Ho, Wo, groups * taps]``. No softmax is applied.
        kernel_size: an integer or (height, width). Their product is the number of taps.
        stride: an integer or (height, width).
        padding: an integer or (height, width).
        dilation: an integer or (height, width).
        groups: the number of groups of channels. Each has its own offsets and masks.
        offset_scale: multiplies each sample's distance from the window's centre.
        remove_center: leaves out the central tap.

    Returns:
        ``[N, Ho, Wo, groups * D]``.

    Raises:
        RuntimeError: if shapes, dtypes or devices do not fit, if a size is past a limit, or if no
            back end can run the call. No kernel has run by then.

    Examples:
        A single tap that looks one pixel to the right. Past the edge it reads zero.

        >>> import torch, deform_compat
        >>> row = torch.tensor([1.0, 2.0, 3.0]).reshape(1, 1, 3, 1)
        >>> offset = torch.tensor([1.0, 0.0]).expand(1, 1, 3, 2)
        >>> mask = torch.ones(1, 1, 3, 1)
        >>> deform_compat.deform_aggregate(row, offset, mask, kernel_size=1).flatten()
        tensor([2., 3., 0.])
    """
    node = fx_leaf(
        deform_aggregate,
        input,
        offset,
        mask,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        offset_scale=offset_scale,
        remove_center=remove_center,
    )
    if node is not None:
        return node
    options = AggregateOptions(
        kernel_size, stride, padding, dilation, groups, offset_scale, remove_center
    )
    return run(AGGREGATE, AggregateTensors(input, offset, mask), options)


@public(ATTENTION)
def deform_attention(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    *,
    points: Sequence[int] | None = None,
) -> Tensor:
    """Multi-scale deformable attention: for each query and head, a weighted sum of samples.

    Args:
        value: ``[N, S, heads, D]``, the levels' pixels one after another.
        spatial_shapes: each level's (height, width), as a list or a tensor.
        locations: ``[N, Q, heads, levels, P, 2]``, as (x, y) from 0 to 1 across a level.
        weights: ``[N, Q, heads, levels, P]``. No softmax is applied.
        points: a count for each level. With it, locations and weights have one axis of
            ``sum(points)`` in place of ``levels`` and ``P``.

    Returns:
        ``[N, Q, heads * D]``.

    Raises:
        RuntimeError: if shapes, dtypes or devices do not fit, if the levels do not add up to
            ``S`` pixels, if a size is past a limit, or if no back end can run the call.

    Examples:
        One query takes one sample, from the middle of a level of 2x2 pixels.

        >>> import torch, deform_compat
        >>> value = torch.tensor([1.0, 2.0, 3.0, 4.0]).reshape(1, 4, 1, 1)
        >>> locations = torch.full((1, 1, 1, 1, 1, 2), 0.5)
        >>> weights = torch.ones(1, 1, 1, 1, 1)
        >>> deform_compat.deform_attention(value, [(2, 2)], locations, weights)
        tensor([[[2.5000]]])
    """
    node = fx_leaf(deform_attention, value, spatial_shapes, locations, weights, points=points)
    if node is not None:
        return node
    return attend(value, spatial_shapes, locations, weights, points, skips_nan=False)


@public(CONV1D)
def deform_conv1d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrSizes = 1,
    padding: IntOrSizes | str = 0,
    dilation: IntOrSizes = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """``deform_conv2d`` for signals, in which each tap has one offset.

    Args:
        input: ``[N, C, L]``, or ``[C, L]`` with an unbatched offset and mask.
        offset: ``[N, offset_groups * k, Lo]``.
        weight: ``[O, C / groups, k]``.
        bias: ``[O]``.
        stride: an integer.
        padding: an integer, ``"same"`` or ``"valid"``.
        dilation: an integer.
        mask: ``[N, offset_groups * k, Lo]``, a factor for each sample.

    Returns:
        ``[N, O, Lo]``, where ``Lo`` is what ``conv1d`` would give.

    Raises:
        RuntimeError: if shapes, dtypes or devices do not fit, if a size is past a limit, or if no
            back end can run the call. No kernel has run by then.

    Examples:
        A single tap that looks half a step ahead. Past the end it reads zero.

        >>> import torch, deform_compat
        >>> signal = torch.tensor([[[2.0, 4.0, 6.0]]])
        >>> offset = torch.full((1, 1, 3), 0.5)
        >>> deform_compat.deform_conv1d(signal, offset, weight=torch.ones(1, 1, 1))
        tensor([[[3., 5., 3.]]])
    """
    node = fx_leaf(deform_conv1d, input, offset, weight, bias, stride, padding, dilation, mask)
    if node is not None:
        return node
    # It is always fast, since torchvision has no such operator whose bits we must keep.
    options = ConvOptions(stride, padding, dilation, zero_edge=False, fast=True)
    return run(CONV1D, ConvTensors(input, offset, weight, bias, mask), options)


@public(CONV3D)
def deform_conv3d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrSizes = 1,
    padding: IntOrSizes | str = 0,
    dilation: IntOrSizes = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """``deform_conv2d`` for volumes and video, in which each tap has three offsets.

    Args:
        input: ``[N, C, D, H, W]``, or ``[C, D, H, W]`` with an unbatched offset and mask.
        offset: ``[N, 3 * offset_groups * kd * kh * kw, Do, Ho, Wo]``, as (d, h, w) for each tap.
        weight: ``[O, C / groups, kd, kh, kw]``.
        bias: ``[O]``.
        stride: an integer or (depth, height, width).
        padding: the same, or ``"same"`` or ``"valid"``.
        dilation: an integer or (depth, height, width).
        mask: ``[N, offset_groups * kd * kh * kw, Do, Ho, Wo]``, a factor for each sample.

    Returns:
        ``[N, O, Do, Ho, Wo]``, where the last three are what ``conv3d`` would give.

    Raises:
        RuntimeError: if shapes, dtypes or devices do not fit, if a size is past a limit, or if no
            back end can run the call. No kernel has run by then.

    Examples:
        With no offsets, it is an ordinary convolution.

        >>> import torch, deform_compat
        >>> volume, weight = torch.rand(1, 2, 4, 5, 6), torch.rand(3, 2, 3, 3, 3)
        >>> offset = torch.zeros(1, 3 * 27, 4, 5, 6)
        >>> output = deform_compat.deform_conv3d(volume, offset, weight, padding=1)
        >>> torch.allclose(output, torch.conv3d(volume, weight, padding=1))
        True
    """
    node = fx_leaf(deform_conv3d, input, offset, weight, bias, stride, padding, dilation, mask)
    if node is not None:
        return node
    # It is always fast, since torchvision has no such operator whose bits we must keep.
    options = ConvOptions(stride, padding, dilation, zero_edge=False, fast=True)
    return run(CONV3D, ConvTensors(input, offset, weight, bias, mask), options)


def attend(
    value: Tensor,
    shapes: Tensor | Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int] | None,
    skips_nan: bool,
) -> Tensor:
    """``deform_attention``, with the choice of rule that ``AttentionOptions`` describes."""
    given = AttentionTensors(value, as_tensor(shapes, value), locations, weights)
    tensors, options = flat_if_free(given, AttentionOptions(points, skips_nan))
    return run(ATTENTION, tensors, options)


def _prepare_scriptable() -> Callable[..., Tensor]:
    """``torch.jit.script`` calls this, and compiles the result in place of ``deform_conv2d``."""
    torchvision_op.import_error()  # It loads torchvision, whose operator the result calls.
    return scriptable.deform_conv2d


deform_conv2d.__prepare_scriptable__ = _prepare_scriptable  # type: ignore[attr-defined]
# Pickles and torch.fx graphs name a function by its module, so give them the public one.
for _function in FUNCTIONS:
    _function.__module__ = "deform_compat"
