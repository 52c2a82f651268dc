"""``DCNv4.modules.dcnv4``. Attributes have upstream's names, for checkpoints and subclasses."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from deform_compat.core.torch_state import untraced

from ..functions import DCNv4Function

_IM2COL_STEP = 256  # Upstream's layer passes this.


class CenterFeatureScaleModule(nn.Module):
    """For each group, the share of the output that is the pixel's own value."""

    def forward(self, query: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return nn.functional.linear(query, weight, bias).sigmoid()


class DCNv4(nn.Module):
    """Projects the values, aggregates them at predicted offsets, and projects the result."""

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        **kwargs: object,
    ) -> None:
        super().__init__()
        if group < 1 or channels % group:
            raise ValueError(f"channels must be a multiple of group, got {channels} and {group}")
        self.channels = channels
        self.group = group
        self.group_channels = channels // group
        self.kernel_size = kernel_size
        self.stride = stride
        self.pad = pad
        self.dilation = dilation
        self.offset_scale = offset_scale
        self.remove_center = int(remove_center)
        self.dw_kernel_size = dw_kernel_size
        self.without_pointwise = without_pointwise
        self.center_feature_scale = center_feature_scale
        self.K = group * (kernel_size**2 - self.remove_center)  # The samples for each pixel.

        if dw_kernel_size is not None:
            self.offset_mask_dw = nn.Conv2d(
                channels,
                channels,
                dw_kernel_size,
                padding=(dw_kernel_size - 1) // 2,
                groups=channels,
            )
        # Each sample has an x, a y and a mask, and the end is padded to a multiple of 8.
        self.offset_mask = nn.Linear(channels, 8 * math.ceil(3 * self.K / 8))
        if not without_pointwise:
            self.value_proj = nn.Linear(channels, channels)
            self.output_proj = nn.Linear(channels, channels, bias=output_bias)
        if center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.zeros(group, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(group))
            self.center_feature_scale_module = CenterFeatureScaleModule()
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for parameter in self.offset_mask.parameters():
            nn.init.zeros_(parameter)
        if self.without_pointwise:
            return
        for projection in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
            if projection.bias is not None:
                nn.init.zeros_(projection.bias)

    def forward(self, input: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """``input`` is ``[N, H * W, C]``, and ``shape`` is (H, W) unless the map is square."""
        maps = _as_maps(input, shape)
        value = maps if self.without_pointwise else self.value_proj(maps)
        if self.dw_kernel_size is not None:
            maps = self.offset_mask_dw(maps.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        output = DCNv4Function.apply(
            value,
            self.offset_mask(maps),
            self.kernel_size,
            self.kernel_size,
            self.stride,
            self.stride,
            self.pad,
            self.pad,
            self.dilation,
            self.dilation,
            self.group,
            self.group_channels,
            self.offset_scale,
            _IM2COL_STEP,
            self.remove_center,
        )
        if self.center_feature_scale:
            share = self.center_feature_scale_module(
                output, self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias
            )
            share = share[..., None].expand(-1, -1, -1, -1, self.group_channels).flatten(3)
            output = output * (1 - share) + value * share
        output = output.flatten(1, 2)
        return output if self.without_pointwise else self.output_proj(output)


def _as_maps(input: Tensor, shape: Sequence[int] | None) -> Tensor:
    """From [batch, pixels, channels] to [batch, height, width, channels]."""
    has_a_shape = not isinstance(input, Proxy)  # torch.fx knows no shapes.
    with untraced():
        if has_a_shape and input.dim() != 3:
            raise RuntimeError(
                f"input must have 3 dimensions [batch, height * width, channels], "
                f"got shape {tuple(input.shape)}"
            )
        pixels = input.shape[1]
        if shape is None:
            side = math.floor(pixels**0.5)  # Dynamo cannot trace math.isqrt.
            shape = (side, side)
        height = shape[0]
        width = shape[1]
        if has_a_shape and height * width != pixels:
            raise RuntimeError(
                f"input has {pixels} pixels, which is not {height} x {width}. "
                f"Pass the map's height and width as shape."
            )
    return input.reshape(input.shape[0], height, width, input.shape[2])
