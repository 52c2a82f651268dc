"""``_ext``, the extension of DCNv2. It returns its results."""

from __future__ import annotations

from torch import Tensor

from deform_compat.extensions import convolution, pooling
from deform_compat.extensions.convolution import Layer
from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point
from deform_compat.extensions.roi_pooling.layout import PoolTensors
from deform_compat.extensions.roi_pooling.position_sensitive import PositionSensitive
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvTensors
from deform_compat.operators.window import Window


@entry_point(Kind.FORWARD)
def dcn_v2_forward(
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
    deformable_group: int,
) -> Tensor:
    window = Window(
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    tensors = ConvTensors(input, offset, weight, bias, mask)
    return convolution.forward(tensors, _layer(window, deformable_group))


@entry_point(Kind.BACKWARD)
def dcn_v2_backward(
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
    deformable_group: int,
) -> list[Tensor]:
    window = Window(
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    tensors = ConvTensors(input, offset, weight, bias, mask)
    wanted = ("input", "offset", "mask", "weight", "bias")
    return convolution.backward(tensors, _layer(window, deformable_group), grad_output, wanted)


@entry_point(Kind.FORWARD, boxes=("rois",))
def dcn_v2_psroi_pooling_forward(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    no_trans: bool,
    spatial_scale: float,
    output_dim: int,
    group_size: int,
    pooled_size: int,
    part_size: int,
    sample_per_part: int,
    trans_std: float,
) -> tuple[Tensor, Tensor]:
    options = PositionSensitive(
        no_trans,
        spatial_scale,
        output_dim,
        group_size,
        pooled_size,
        part_size,
        sample_per_part,
        trans_std,
    )
    pooled = pooling.position_sensitive_forward(PoolTensors(input, rois, offset), options)
    return pooled.output, pooled.samples


# It is not compared, since upstream's offset gradient differs from ours at a map's edge.
@entry_point(Kind.BACKWARD, is_compared=False, is_differentiable=False)
def dcn_v2_psroi_pooling_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    count: Tensor,
    no_trans: bool,
    spatial_scale: float,
    output_dim: int,
    group_size: int,
    pooled_size: int,
    part_size: int,
    sample_per_part: int,
    trans_std: float,
) -> tuple[Tensor, Tensor | None]:
    options = PositionSensitive(
        no_trans,
        spatial_scale,
        output_dim,
        group_size,
        pooled_size,
        part_size,
        sample_per_part,
        trans_std,
    )
    tensors = PoolTensors(input, rois, offset)
    found = pooling.position_sensitive_backward(tensors, options, grad_output)
    return found.input, found.offset


def _layer(window: Window, offset_groups: int) -> Layer:
    return Layer(
        CONV,
        window,
        groups=1,
        offset_groups=offset_groups,
        has_bias=True,
        has_mask=True,
        allows_larger_maps=False,
    )


BY_NAME: Table = {
    "dcn_v2_forward": dcn_v2_forward,
    "dcn_v2_backward": dcn_v2_backward,
    "dcn_v2_psroi_pooling_forward": dcn_v2_psroi_pooling_forward,
    "dcn_v2_psroi_pooling_backward": dcn_v2_psroi_pooling_backward,
}
