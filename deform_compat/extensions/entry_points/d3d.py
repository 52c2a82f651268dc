"""``D3D``, the 3-D convolution of D3Dnet and its copies. It returns its results."""

from torch import Tensor

from deform_compat.extensions import convolution
from deform_compat.extensions.convolution import Layer
from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point
from deform_compat.operators.conv import CONV3D
from deform_compat.operators.conv.call import ConvTensors
from deform_compat.operators.window import Window


@entry_point(Kind.FORWARD)
def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    kernel_d: int,
    kernel_h: int,
    kernel_w: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    pad_d: int,
    pad_h: int,
    pad_w: int,
    dilation_d: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> Tensor:
    window = Window(
        kernel=(kernel_d, kernel_h, kernel_w),
        stride=(stride_d, stride_h, stride_w),
        padding=(pad_d, pad_h, pad_w),
        dilation=(dilation_d, dilation_h, dilation_w),
    )
    tensors = ConvTensors(input, offset, weight, bias, mask=None)
    return convolution.forward(tensors, _layer(window, group, deformable_group))


@entry_point(Kind.BACKWARD)
def deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    kernel_d: int,
    kernel_h: int,
    kernel_w: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    pad_d: int,
    pad_h: int,
    pad_w: int,
    dilation_d: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> list[Tensor]:
    window = Window(
        kernel=(kernel_d, kernel_h, kernel_w),
        stride=(stride_d, stride_h, stride_w),
        padding=(pad_d, pad_h, pad_w),
        dilation=(dilation_d, dilation_h, dilation_w),
    )
    layer = _layer(window, group, deformable_group)
    tensors = ConvTensors(input, offset, weight, bias, mask=None)
    wanted = ("input", "offset", "weight", "bias")
    return convolution.backward(tensors, layer, grad_output, wanted)


def _layer(window: Window, groups: int, offset_groups: int) -> Layer:
    return Layer(
        CONV3D,
        window,
        groups,
        offset_groups,
        has_bias=True,
        has_mask=False,
        allows_larger_maps=False,
    )


BY_NAME: Table = {
    "deform_conv_forward": deform_conv_forward,
    "deform_conv_backward": deform_conv_backward,
}
