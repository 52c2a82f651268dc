"""``DCN``, the extension that NLSPN carries. It has mmcv's names, but returns its results."""

from torch import Tensor

from deform_compat.extensions import convolution
from deform_compat.extensions.convolution import Layer
from deform_compat.extensions.entry_points import dcn_v2
from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvTensors
from deform_compat.operators.window import Window


@entry_point(Kind.FORWARD)
def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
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
    im2col_step: int,
) -> Tensor:
    window = Window(
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    layer = _layer(window, group, deformable_group, has_mask=False)
    return convolution.forward(ConvTensors(input, offset, weight, bias, mask=None), layer)


@entry_point(Kind.BACKWARD)
def deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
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
    im2col_step: int,
) -> list[Tensor]:
    window = Window(
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    layer = _layer(window, group, deformable_group, has_mask=False)
    tensors = ConvTensors(input, offset, weight, bias, mask=None)
    wanted = ("input", "offset", "weight", "bias")
    return convolution.backward(tensors, layer, grad_output, wanted)


@entry_point(Kind.FORWARD)
def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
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
    im2col_step: int,
) -> Tensor:
    window = Window(
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    layer = _layer(window, group, deformable_group, has_mask=True)
    return convolution.forward(ConvTensors(input, offset, weight, bias, mask), layer)


@entry_point(Kind.BACKWARD)
def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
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
    im2col_step: int,
) -> list[Tensor]:
    window = Window(
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    layer = _layer(window, group, deformable_group, has_mask=True)
    tensors = ConvTensors(input, offset, weight, bias, mask)
    wanted = ("input", "offset", "mask", "weight", "bias")
    return convolution.backward(tensors, layer, grad_output, wanted)


def _layer(window: Window, groups: int, offset_groups: int, has_mask: bool) -> Layer:
    return Layer(
        CONV,
        window,
        groups,
        offset_groups,
        has_bias=True,
        has_mask=has_mask,
        allows_larger_maps=False,
    )


BY_NAME: Table = {
    "deform_conv_forward": deform_conv_forward,
    "deform_conv_backward": deform_conv_backward,
    "modulated_deform_conv_forward": modulated_deform_conv_forward,
    "modulated_deform_conv_backward": modulated_deform_conv_backward,
    "deform_psroi_pooling_forward": dcn_v2.dcn_v2_psroi_pooling_forward,
    "deform_psroi_pooling_backward": dcn_v2.dcn_v2_psroi_pooling_backward,
}
