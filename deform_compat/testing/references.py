"""Each operator's float64 reference, with the signature of its public function."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from deform_compat.core.private import autocast_off
from deform_compat.dispatch.request import new_request
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.aggregate.call import AggregateOptions, AggregateTensors
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.call import AttentionOptions, AttentionTensors
from deform_compat.operators.attention.levels import as_tensor
from deform_compat.operators.base import CallT, Operator, OptionsT, Role, TensorsT
from deform_compat.operators.conv import CONV, CONV1D, CONV3D
from deform_compat.operators.conv.call import ConvOptions, ConvTensors
from deform_compat.operators.window import IntOrSizes
from deform_compat.settings import state


def reference_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrSizes = (1, 1),
    padding: IntOrSizes | str = (0, 0),
    dilation: IntOrSizes = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """``deform_conv2d`` in float64 on the CPU, for tensors of any dtype and device.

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
        ``[N, O, Ho, Wo]``, in float64 on the CPU. Gradients flow back to the tensors that you gave.

    Raises:
        RuntimeError: if the shapes do not fit, or if a size is past a limit.

    Examples:
        >>> import torch, deform_compat
        >>> from deform_compat.testing import reference_conv2d
        >>> input, weight = torch.rand(1, 4, 8, 8), torch.rand(6, 4, 3, 3)
        >>> offset = torch.randn(1, 2 * 3 * 3, 8, 8)
        >>> expected = reference_conv2d(input, offset, weight, padding=1)
        >>> expected.shape, expected.dtype
        (torch.Size([1, 6, 8, 8]), torch.float64)
        >>> actual = deform_compat.deform_conv2d(input, offset, weight, padding=1)
        >>> torch.allclose(actual.double(), expected, atol=1e-4)
        True
    """
    options = ConvOptions(stride, padding, dilation, zero_edge=False, fast=state.settings.fast)
    return _reference(CONV, ConvTensors(input, offset, weight, bias, mask), options)


def reference_conv1d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrSizes = 1,
    padding: IntOrSizes | str = 0,
    dilation: IntOrSizes = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """``deform_conv1d`` in float64 on the CPU, for tensors of any dtype and device.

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
        ``[N, O, Lo]``, in float64 on the CPU. Gradients flow back to the tensors that you gave.

    Raises:
        RuntimeError: if the shapes do not fit, or if a size is past a limit.

    Examples:
        A single tap that looks half a step ahead. Past the end it reads zero.

        >>> import torch
        >>> from deform_compat.testing import reference_conv1d
        >>> signal = torch.tensor([[[2.0, 4.0, 6.0]]])
        >>> offset = torch.full((1, 1, 3), 0.5)
        >>> reference_conv1d(signal, offset, weight=torch.ones(1, 1, 1))
        tensor([[[3., 5., 3.]]], dtype=torch.float64)
    """
    options = ConvOptions(stride, padding, dilation, zero_edge=False, fast=True)
    return _reference(CONV1D, ConvTensors(input, offset, weight, bias, mask), options)


def reference_conv3d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrSizes = 1,
    padding: IntOrSizes | str = 0,
    dilation: IntOrSizes = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """``deform_conv3d`` in float64 on the CPU, for tensors of any dtype and device.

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
        ``[N, O, Do, Ho, Wo]``, in float64 on the CPU. Gradients flow back to the tensors that you
        gave.

    Raises:
        RuntimeError: if the shapes do not fit, or if a size is past a limit.

    Examples:
        With no offsets, it is an ordinary convolution.

        >>> import torch
        >>> from deform_compat.testing import reference_conv3d
        >>> volume, weight = torch.rand(1, 2, 4, 5, 6), torch.rand(3, 2, 3, 3, 3)
        >>> offset = torch.zeros(1, 3 * 27, 4, 5, 6)
        >>> output = reference_conv3d(volume, offset, weight, padding=1)
        >>> torch.allclose(output, torch.conv3d(volume.double(), weight.double(), padding=1))
        True
    """
    options = ConvOptions(stride, padding, dilation, zero_edge=False, fast=True)
    return _reference(CONV3D, ConvTensors(input, offset, weight, bias, mask), options)


def reference_aggregate(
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
    """``deform_aggregate`` in float64 on the CPU, for tensors of any dtype and device.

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
        ``[N, Ho, Wo, groups * D]``, in float64 on the CPU. Gradients flow back to the tensors that
        you gave.

    Raises:
        RuntimeError: if the shapes do not fit, or if a size is past a limit.

    Examples:
        A single tap that looks one pixel to the right. Past the edge it reads zero.

        >>> import torch
        >>> from deform_compat.testing import reference_aggregate
        >>> row = torch.tensor([1.0, 2.0, 3.0]).reshape(1, 1, 3, 1)
        >>> offset = torch.tensor([1.0, 0.0]).expand(1, 1, 3, 2)
        >>> reference_aggregate(row, offset, torch.ones(1, 1, 3, 1), kernel_size=1).flatten()
        tensor([2., 3., 0.], dtype=torch.float64)
    """
    options = AggregateOptions(
        kernel_size, stride, padding, dilation, groups, offset_scale, remove_center
    )
    return _reference(AGGREGATE, AggregateTensors(input, offset, mask), options)


def reference_attention(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    *,
    points: Sequence[int] | None = None,
) -> Tensor:
    """``deform_attention`` in float64 on the CPU, for tensors of any dtype and device.

    Args:
        value: ``[N, S, heads, D]``, the levels' pixels one after another.
        spatial_shapes: each level's (height, width), as a list or a tensor.
        locations: ``[N, Q, heads, levels, P, 2]``, as (x, y) from 0 to 1 across a level.
        weights: ``[N, Q, heads, levels, P]``. No softmax is applied.
        points: a count for each level. With it, locations and weights have one axis of
            ``sum(points)`` in place of ``levels`` and ``P``.

    Returns:
        ``[N, Q, heads * D]``, in float64 on the CPU. Gradients flow back to the tensors that you
        gave.

    Raises:
        RuntimeError: if the shapes do not fit, if the levels do not add up to ``S`` pixels, or if a
            size is past a limit.

    Examples:
        A sample from the middle of a level of 2x2 pixels takes a quarter of each.

        >>> import torch
        >>> from deform_compat.testing import reference_attention
        >>> value = torch.rand(1, 4, 1, 1, requires_grad=True)
        >>> locations = torch.full((1, 1, 1, 1, 1, 2), 0.5)
        >>> weights = torch.ones(1, 1, 1, 1, 1)
        >>> reference_attention(value, [(2, 2)], locations, weights).sum().backward()
        >>> value.grad.flatten()
        tensor([0.2500, 0.2500, 0.2500, 0.2500])
    """
    tensors = AttentionTensors(value, as_tensor(spatial_shapes, value), locations, weights)
    return _reference(ATTENTION, tensors, AttentionOptions(points, skips_nan=False))


def _reference(
    operator: Operator[TensorsT, OptionsT, CallT], tensors: TensorsT, options: OptionsT
) -> Tensor:
    exact = []
    for tensor, role in zip(tensors, operator.roles.values()):
        if isinstance(tensor, Tensor):  # Anything else is absent, or left for validation to name.
            tensor = tensor.cpu()
            if role is not Role.INDEX:
                tensor = tensor.double()
        exact.append(tensor)
    with autocast_off():
        request = new_request(operator, operator.tensors_type(*exact), options)
        return request.finish(request.operator.reference(request.call))
