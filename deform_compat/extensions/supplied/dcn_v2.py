"""``dcn_v2``: the DCNv2 layers of CenterNet and FairMOT.

Parameters and attributes have upstream's names, for checkpoints and subclasses.
"""

from __future__ import annotations

import torch
import torch.fx
from torch import Tensor, nn

from deform_compat.core.arguments import as_sizes
from deform_compat.dispatch.path import compute
from deform_compat.extensions import convolution, pooling
from deform_compat.extensions.roi_pooling.layout import PoolTensors
from deform_compat.extensions.roi_pooling.position_sensitive import PositionSensitive
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvTensors
from deform_compat.operators.window import IntOrSizes


@torch.fx.wrap
def dcn_v2_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: IntOrSizes,
    padding: IntOrSizes,
    dilation: IntOrSizes,
    deformable_groups: int,
) -> Tensor:
    tensors = ConvTensors(input, offset, weight, bias, mask)
    options = convolution.extension_options(stride, padding, dilation)
    request = convolution.checked_request(
        CONV, tensors, options, groups=1, offset_groups=deformable_groups
    )
    return compute(request)


class DCNv2(nn.Module):
    """A modulated deformable convolution that is given its offset and mask."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrSizes,
        stride: IntOrSizes,
        padding: IntOrSizes,
        dilation: IntOrSizes = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = as_sizes("kernel_size", kernel_size, minimum=1)
        self.stride = as_sizes("stride", stride, minimum=1)
        self.padding = as_sizes("padding", padding, minimum=0)
        self.dilation = as_sizes("dilation", dilation, minimum=1)
        self.deformable_groups = deformable_groups
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fan_in = self.weight.shape[1:].numel()
        bound = fan_in**-0.5
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        output: Tensor = dcn_v2_conv(
            input,
            offset,
            mask,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            self.deformable_groups,
        )
        return output


class DCN(DCNv2):
    """A ``DCNv2`` that predicts its offset and mask with ``conv_offset_mask``, zero at first."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrSizes,
        stride: IntOrSizes,
        padding: IntOrSizes,
        dilation: IntOrSizes = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, deformable_groups
        )
        kernel_h, kernel_w = self.kernel_size
        stride_h, stride_w = self.stride
        pad_h, pad_w = self.padding
        # Upstream's is not dilated, and checkpoints depend on that.
        self.conv_offset_mask = nn.Conv2d(
            in_channels,
            3 * deformable_groups * kernel_h * kernel_w,
            kernel_size=(kernel_h, kernel_w),
            stride=(stride_h, stride_w),
            padding=(pad_h, pad_w),
        )
        self.init_offset()

    def init_offset(self) -> None:
        for parameter in self.conv_offset_mask.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        predicted = self.conv_offset_mask(input)
        kernel_h, kernel_w = self.kernel_size
        offset_channels = 2 * self.deformable_groups * kernel_h * kernel_w
        offset = predicted[:, :offset_channels]
        mask = predicted[:, offset_channels:].sigmoid()
        return super().forward(input, offset, mask)


@torch.fx.wrap
def dcn_v2_pooling(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    spatial_scale: float,
    pooled_size: int,
    output_dim: int,
    no_trans: bool,
    group_size: int = 1,
    part_size: int | None = None,
    sample_per_part: int = 4,
    trans_std: float = 0.0,
) -> Tensor:
    options = PositionSensitive(
        no_trans=no_trans,
        spatial_scale=spatial_scale,
        output_dim=output_dim,
        group_size=group_size,
        pooled_size=pooled_size,
        part_size=pooled_size if part_size is None else part_size,
        sample_per_part=sample_per_part,
        trans_std=trans_std,
    )
    return pooling.position_sensitive_forward(PoolTensors(input, rois, offset), options).output


class DCNv2Pooling(nn.Module):
    """Position-sensitive RoI pooling that is given its offset."""

    def __init__(
        self,
        spatial_scale: float,
        pooled_size: int,
        output_dim: int,
        no_trans: bool,
        group_size: int = 1,
        part_size: int | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.0,
    ) -> None:
        super().__init__()
        self.spatial_scale = spatial_scale
        self.pooled_size = pooled_size
        self.output_dim = output_dim
        self.no_trans = no_trans
        self.group_size = group_size
        self.part_size = pooled_size if part_size is None else part_size
        self.sample_per_part = sample_per_part
        self.trans_std = trans_std

    def forward(self, input: Tensor, rois: Tensor, offset: Tensor | None) -> Tensor:
        output: Tensor = dcn_v2_pooling(
            input,
            rois,
            offset,
            self.spatial_scale,
            self.pooled_size,
            self.output_dim,
            self.no_trans,
            self.group_size,
            self.part_size,
            self.sample_per_part,
            self.trans_std,
        )
        return output


class DCNPooling(DCNv2Pooling):
    """Predicts an offset and a mask from a first pooling with ``offset_mask_fc``, zero at first."""

    def __init__(
        self,
        spatial_scale: float,
        pooled_size: int,
        output_dim: int,
        no_trans: bool,
        group_size: int = 1,
        part_size: int | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.0,
        deform_fc_dim: int = 1024,
    ) -> None:
        super().__init__(
            spatial_scale,
            pooled_size,
            output_dim,
            no_trans,
            group_size,
            part_size,
            sample_per_part,
            trans_std,
        )
        self.deform_fc_dim = deform_fc_dim
        if not no_trans:
            bins = pooled_size**2
            self.offset_mask_fc = nn.Sequential(
                nn.Linear(bins * output_dim, deform_fc_dim),
                nn.ReLU(inplace=True),
                nn.Linear(deform_fc_dim, deform_fc_dim),
                nn.ReLU(inplace=True),
                nn.Linear(deform_fc_dim, 3 * bins),
            )
            for parameter in self.offset_mask_fc[-1].parameters():
                nn.init.zeros_(parameter)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        unshifted = super().forward(input, rois, None)
        if self.no_trans:
            return unshifted
        size = self.pooled_size
        by_box = unshifted.reshape(-1, self.output_dim * size * size)
        predicted: Tensor = self.offset_mask_fc(by_box).reshape(-1, 3, size, size)
        offset = predicted[:, :2]
        mask = predicted[:, 2:].sigmoid()
        return super().forward(input, rois, offset) * mask
