"""mmcv's five calls for the convolution, which mmdet 1.x, BasicSR and detectron2 have too.

Their results go into the caller's buffers. The gradients of the input, the weight and the bias are
added to theirs, and the other results overwrite theirs. The calls without a mask give the width
before the height, and their ``d`` is the stride.
"""

import torch
from torch import Tensor

from deform_compat.extensions import convolution
from deform_compat.extensions.convolution import Layer
from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvTensors
from deform_compat.operators.window import Window


@entry_point(Kind.FORWARD, results=("output",))
def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> None:
    window = Window((kH, kW), (dH, dW), (padH, padW), (dilationH, dilationW))
    tensors = ConvTensors(input, offset, weight, bias=None, mask=None)
    convolution.forward_into_buffer(tensors, _plain(window, group, deformable_group), output)


@entry_point(Kind.BACKWARD, results=("gradInput", "gradOffset"))
def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradInput: Tensor,
    gradOffset: Tensor,
    weight: Tensor,
    columns: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> None:
    window = Window((kH, kW), (dH, dW), (padH, padW), (dilationH, dilationW))
    layer = _plain(window, group, deformable_group)
    tensors = ConvTensors(input, offset, weight, bias=None, mask=None)
    buffers = {"input": gradInput, "offset": gradOffset}
    convolution.backward_into_buffers(tensors, layer, gradOutput, buffers)


@entry_point(Kind.BACKWARD, results=("gradWeight",))
def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradWeight: Tensor,
    columns: Tensor,
    ones: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    scale: float = 1,
    im2col_step: int = 1,
) -> None:
    window = Window((kH, kW), (dH, dW), (padH, padW), (dilationH, dilationW))
    layer = _plain(window, group, deformable_group)
    tensors = ConvTensors(input, offset, _shaped_as_the_weight(gradWeight), bias=None, mask=None)
    convolution.backward_into_buffers(tensors, layer, gradOutput, {"weight": gradWeight}, scale)


@entry_point(Kind.FORWARD, results=("output",))
def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> None:
    window = Window(
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    layer = _modulated(window, group, deformable_group, with_bias)
    convolution.forward_into_buffer(ConvTensors(input, offset, weight, bias, mask), layer, output)


@entry_point(
    Kind.BACKWARD, results=("grad_input", "grad_weight", "grad_bias", "grad_offset", "grad_mask")
)
def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> None:
    window = Window(
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    layer = _modulated(window, group, deformable_group, with_bias)
    tensors = ConvTensors(input, offset, weight, bias, mask)
    buffers = {"input": grad_input, "offset": grad_offset, "weight": grad_weight}
    if with_bias:
        buffers["bias"] = grad_bias
    buffers["mask"] = grad_mask
    convolution.backward_into_buffers(tensors, layer, grad_output, buffers)


def _plain(window: Window, groups: int, offset_groups: int) -> Layer:
    return Layer(
        CONV,
        window,
        groups,
        offset_groups,
        has_bias=False,
        has_mask=False,
        allows_larger_maps=False,
    )


def _modulated(window: Window, groups: int, offset_groups: int, has_bias: bool) -> Layer:
    return Layer(
        CONV, window, groups, offset_groups, has_bias, has_mask=True, allows_larger_maps=True
    )


def _shaped_as_the_weight(grad_weight: Tensor) -> Tensor:
    """For the call that is not given the weight, whose gradient depends only on its shape."""
    if isinstance(grad_weight, Tensor) and torch.is_grad_enabled():
        # Autograd will save this tensor, and the buffer is about to change.
        return torch.zeros_like(grad_weight)
    return grad_weight


BY_NAME: Table = {
    "deform_conv_forward": deform_conv_forward,
    "deform_conv_backward_input": deform_conv_backward_input,
    "deform_conv_backward_parameters": deform_conv_backward_parameters,
    "modulated_deform_conv_forward": modulated_deform_conv_forward,
    "modulated_deform_conv_backward": modulated_deform_conv_backward,
}
