"""``DCNv3``, the extension of InternImage. Its version 1.0, and detrex, lack ``remove_center``."""

from torch import Tensor

from deform_compat.extensions import aggregation
from deform_compat.extensions.aggregation import Layer
from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point
from deform_compat.operators.window import Window


@entry_point(Kind.FORWARD)
def dcnv3_forward(
    input: Tensor,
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
    group_channels: int,
    offset_scale: float,
    im2col_step: int,
    remove_center: bool = False,
) -> Tensor:
    window = Window(
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    layer = Layer(window, group, group_channels, offset_scale, remove_center)
    return aggregation.forward(input, offset, mask, layer)


@entry_point(Kind.BACKWARD)
def dcnv3_backward(
    input: Tensor,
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
    group_channels: int,
    offset_scale: float,
    grad_output: Tensor,
    im2col_step: int,
    remove_center: bool = False,
) -> list[Tensor]:
    window = Window(
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    layer = Layer(window, group, group_channels, offset_scale, remove_center)
    return aggregation.backward(input, offset, mask, layer, grad_output)


BY_NAME: Table = {
    "dcnv3_forward": dcnv3_forward,
    "dcnv3_backward": dcnv3_backward,
}
