"""Random aggregations, and the layers that are checked and timed."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.operators import window
from deform_compat.operators.aggregate.call import AggregateCall, validate
from deform_compat.operators.aggregate.plain import axes_of
from deform_compat.operators.base import Contender
from deform_compat.operators.draw import Draw
from deform_compat.operators.window import Layer

CASES: dict[str, dict[str, Any]] = {
    **window.CASES,
    "13 channels per group": {"channels": 39, "groups": 3},
    "32 channels per group": {"channels": 128, "groups": 4},
    "offset_scale and remove_center": {"offset_scale": 2.0, "remove_center": True},
    "realistic width": {**window.WIDE_ROWS, "channels": 256, "groups": 1},
}

LAYERS = (
    Layer("56x56", 8, 128, 128, 56, 56, groups=4),
    Layer("28x28", 8, 256, 256, 28, 28, groups=8),
    Layer("14x14", 8, 512, 512, 14, 14, groups=16),
    Layer("7x7", 8, 1024, 1024, 7, 7, groups=32),
)


def random_aggregate(
    channels: int = 8,
    groups: int = 2,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    **common: Any,
) -> AggregateCall:
    like = window.Sample(**common)
    (frame, size, grid), draw = like.geometry(), Draw(like.seed, like.device)
    samples = groups * (frame.kernel[0] * frame.kernel[1] - remove_center)
    exact = like.offset_dtype or like.dtype
    tensors = (
        draw((like.batch, *size, channels), like.dtype),
        draw((like.batch, *grid, 2 * samples), exact, like.spread, like.whole),
        draw((like.batch, *grid, samples), exact),
    )
    return validate(tensors, (*frame, groups, offset_scale, remove_center))


def grid_sample_form(call: AggregateCall) -> Contender:
    """The usual stand-in for the DCNv3 kernel, with its layouts and grid prepared beforehand."""
    height, width = call.image_size
    y, x = (axis.start + axis.offset for axis in axes_of(call, (0, 0), torch.int64))
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=-1)

    def by_group(values: Tensor) -> Tensor:
        """[N, rows, columns, groups, ...] to [N * groups, pixels, ...]."""
        return values.flatten(1, 2).transpose(1, 2).flatten(0, 1).to(call.input.dtype).contiguous()

    image = call.input.permute(0, 3, 1, 2).reshape(
        -1, call.input.shape[3] // call.groups, height, width
    )
    mask = by_group(call.mask.reshape(y.shape)).unsqueeze(1)

    def function(image: Tensor, grid: Tensor, mask: Tensor) -> Tensor:
        return (functional.grid_sample(image, grid, align_corners=False) * mask).sum(dim=-1)

    return Contender(function, (image.contiguous(), by_group(grid), mask))
