"""``dcn_v2``: the DCNv2 layers of CenterNet and FairMOT."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.fx
from torch import Tensor, nn

from deform_compat.core.arguments import as_pair
from deform_compat.dispatch.path import compute
from deform_compat.extensions.adapters import refusing, unsupported
from deform_compat.extensions.convolution import checked_request

dcn_v2_pooling = refusing("dcn_v2_pooling")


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
        self.kernel_size = as_pair("kernel_size", kernel_size, 1)
        self.stride = as_pair("stride", stride, 1)
        self.padding = as_pair("padding", padding, 0)
        self.dilation = as_pair("dilation", dilation, 1)
        self.deformable_groups = deformable_groups
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1:].numel() ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        window = (self.stride, self.padding, self.dilation)
        output: Tensor = dcn_v2_conv(
            input, offset, mask, self.weight, self.bias, *window, self.deformable_groups
        )
        return output


class DCN(DCNv2):
    """A ``DCNv2`` that predicts its offset and mask with ``conv_offset_mask``, zero at first."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        samples = self.deformable_groups * self.kernel_size[0] * self.kernel_size[1]
        # Not dilated, as upstream's is not: checkpoints depend on it.
        self.conv_offset_mask = nn.Conv2d(
            self.in_channels, 3 * samples, self.kernel_size, self.stride, self.padding
        )
        self.init_offset()

    def init_offset(self) -> None:
        for parameter in self.conv_offset_mask.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        predicted = self.conv_offset_mask(input)
        split = 2 * self.deformable_groups * self.kernel_size[0] * self.kernel_size[1]
        return super().forward(input, predicted[:, :split], predicted[:, split:].sigmoid())


class DCNv2Pooling(nn.Module):
    """Importable, but not supplied."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise unsupported(f"dcn_v2.{type(self).__name__}")


class DCNPooling(DCNv2Pooling):
    """Importable, but not supplied."""
