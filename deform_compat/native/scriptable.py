"""What ``torch.jit.script`` compiles in place of ``deform_conv2d``: torchvision's operator.

This is TorchScript, which cannot read ``Tensor | None`` or call the package's helpers.
"""

from typing import Optional

import torch
from torch import Tensor


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Optional[Tensor] = None,
) -> Tensor:
    # The operator's kernel reports bad shapes. max() only keeps them from dividing by zero here.
    groups = input.size(1) // max(weight.size(1), 1)
    offset_groups = offset.size(1) // max(2 * weight.size(2) * weight.size(3), 1)
    use_mask = mask is not None
    if mask is None:
        mask = input.new_zeros([input.size(0), 1])
    if bias is None:
        bias = input.new_zeros([weight.size(0)])
    output: Tensor = torch.ops.torchvision.deform_conv2d(
        input,
        weight,
        offset,
        mask,
        bias,
        *stride,
        *padding,
        *dilation,
        groups,
        offset_groups,
        use_mask,
    )
    return output
