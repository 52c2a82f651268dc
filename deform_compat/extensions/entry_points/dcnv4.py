"""``DCNv4.ext``, the extension of FlashInternImage, and the two autograd functions around it."""

from torch import Tensor

from deform_compat.extensions import aggregation, attention
from deform_compat.extensions.aggregation import Layer
from deform_compat.extensions.attention import Levels
from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point
from deform_compat.operators.window import Window


@entry_point(Kind.FORWARD)
def dcnv4_forward(
    input: Tensor,
    offset_mask: Tensor,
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
    remove_center: bool,
    d_stride: int,
    block_thread: int,
    softmax: bool,
) -> Tensor:
    window = Window(
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    layer = Layer(window, group, group_channels, offset_scale, remove_center)
    return aggregation.packed_forward(input, offset_mask, layer, softmax)


@entry_point(Kind.BACKWARD)
def dcnv4_backward(
    input: Tensor,
    offset_mask: Tensor,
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
    grad_output: Tensor,
    remove_center: bool,
    d_stride: int,
    block_thread: int,
    softmax: bool,
) -> list[Tensor]:
    window = Window(
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    layer = Layer(window, group, group_channels, offset_scale, remove_center)
    return aggregation.packed_backward(input, offset_mask, layer, softmax, grad_output)


@entry_point(Kind.APPLY)
def dcnv4_apply(
    input: Tensor,
    offset_mask: Tensor,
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
    remove_center: bool,
    ignored_0: object = None,
    ignored_1: object = None,
    ignored_2: object = None,
    ignored_3: object = None,
    ignored_4: object = None,
    ignored_5: object = None,
) -> Tensor:
    """``DCNv4Function.apply``. Upstream's scripts append six settings of its CUDA launch."""
    window = Window(
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    layer = Layer(window, group, group_channels, offset_scale, remove_center)
    return aggregation.packed_forward(input, offset_mask, layer, applies_softmax=False)


@entry_point(Kind.FORWARD, locations=("sampling_loc_attn",))
def flash_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    im2col_step: int,
    K: int,
    d_stride: int,
    block_thread: int,
) -> Tensor:
    levels = Levels(value, value_spatial_shapes, value_level_start_index)
    return attention.packed_forward(levels, sampling_loc_attn, points=K)


@entry_point(Kind.BACKWARD, locations=("sampling_loc_attn",))
def flash_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    grad_output: Tensor,
    im2col_step: int,
    K: int,
    d_stride: int,
    block_thread: int,
) -> list[Tensor]:
    levels = Levels(value, value_spatial_shapes, value_level_start_index)
    return attention.packed_backward(levels, sampling_loc_attn, points=K, grad_output=grad_output)


@entry_point(Kind.APPLY)
def flash_deform_attn_apply(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    im2col_step: int,
    K: int = 8,
) -> Tensor:
    """``FlashDeformAttnFunction.apply``."""
    levels = Levels(value, value_spatial_shapes, value_level_start_index)
    return attention.packed_forward(levels, sampling_loc_attn, points=K)


BY_NAME: Table = {
    "dcnv4_forward": dcnv4_forward,
    "dcnv4_backward": dcnv4_backward,
    "flash_deform_attn_forward": flash_deform_attn_forward,
    "flash_deform_attn_backward": flash_deform_attn_backward,
}
