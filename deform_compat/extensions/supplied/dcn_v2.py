"""``dcn_v2``: the DCNv2 layers of CenterNet and FairMOT."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.fx
from torch import Tensor, nn

from deform_compat.core.arguments import as_sizes
from deform_compat.dispatch.path import compute
from deform_compat.extensions.convolution import checked_request
from deform_compat.extensions.pooling import psroi_forward


@torch.fx.wrap
def dcn_v2_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: int | Sequence[int],
    padding: int | Sequence[int],
    dilation: int | Sequence[int],
    deformable_groups: int,
) -> Tensor:
    tensors, window = (input, offset, weight, bias, mask), (stride, padding, dilation)
    return compute(checked_request(tensors, window, 1, deformable_groups))


class DCNv2(nn.Module):
    """A modulated deformable convolution that is given its offset and mask."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int],
        padding: int | Sequence[int],
        dilation: int | Sequence[int] = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = as_sizes("kernel_size", kernel_size, 1)
        self.stride = as_sizes("stride", stride, 1)
        self.padding = as_sizes("padding", padding, 0)
        self.dilation = as_sizes("dilation", dilation, 1)
        self.deformable_groups = deformable_groups
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1:].numel() ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        options = (self.stride, self.padding, self.dilation, self.deformable_groups)
        output: Tensor = dcn_v2_conv(input, offset, mask, self.weight, self.bias, *options)
        return output


class DCN(DCNv2):
    """A ``DCNv2`` that predicts its offset and mask with ``conv_offset_mask``, zero at first."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        samples = self.deformable_groups * self.kernel_size[0] * self.kernel_size[1]
        # Not dilated, as upstream's is not: checkpoints depend on it.
        window: list[Any] = [self.kernel_size, self.stride, self.padding]
        self.conv_offset_mask = nn.Conv2d(self.in_channels, 3 * samples, *window)
        self.init_offset()

    def init_offset(self) -> None:
        for parameter in self.conv_offset_mask.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        predicted = self.conv_offset_mask(input)
        split = 2 * self.deformable_groups * self.kernel_size[0] * self.kernel_size[1]
        return super().forward(input, predicted[:, :split], predicted[:, split:].sigmoid())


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
    part_size = pooled_size if part_size is None else part_size
    output, _ = psroi_forward(dict(locals()))
    return output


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
        self.spatial_scale, self.pooled_size = spatial_scale, pooled_size
        self.output_dim, self.no_trans, self.group_size = output_dim, no_trans, group_size
        self.part_size = pooled_size if part_size is None else part_size
        self.sample_per_part, self.trans_std = sample_per_part, trans_std

    def forward(self, input: Tensor, rois: Tensor, offset: Tensor | None) -> Tensor:
        output: Tensor = dcn_v2_pooling(
            *(input, rois, offset, self.spatial_scale, self.pooled_size, self.output_dim),
            *(self.no_trans, self.group_size, self.part_size, self.sample_per_part, self.trans_std),
        )
        return output


class DCNPooling(DCNv2Pooling):
    """Predicts an offset and a mask from a first pooling with ``offset_mask_fc``, zero at first."""

    def __init__(self, *arguments: Any, deform_fc_dim: int = 1024, **options: Any) -> None:
        if len(arguments) == 9:  # it follows the parent's eight
            arguments, deform_fc_dim = arguments[:8], arguments[8]
        super().__init__(*arguments, **options)
        self.deform_fc_dim, cells = deform_fc_dim, self.pooled_size**2
        if not self.no_trans:
            self.offset_mask_fc = nn.Sequential(
                *(nn.Linear(cells * self.output_dim, deform_fc_dim), nn.ReLU(inplace=True)),
                *(nn.Linear(deform_fc_dim, deform_fc_dim), nn.ReLU(inplace=True)),
                nn.Linear(deform_fc_dim, 3 * cells),
            )
            for parameter in self.offset_mask_fc[-1].parameters():
                nn.init.zeros_(parameter)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        unshifted = super().forward(input, rois, None)
        if self.no_trans:
            return unshifted
        size = self.pooled_size
        predicted: Tensor = self.offset_mask_fc(unshifted.flatten(1)).unflatten(1, (3, size, size))
        return super().forward(input, rois, predicted[:, :2]) * predicted[:, 2:].sigmoid()
