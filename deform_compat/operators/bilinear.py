"""The references' sampling. No back end uses it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from deform_compat.operators.window import WindowCall


def bilinear(image: Tensor, y: Tensor, x: Tensor, zero_edge: bool) -> Tensor:
    """Samples [N, groups, D, H, W] at [N, groups, Ho, Wo], giving [N, groups, D, Ho, Wo]."""
    depth, height, width = image.shape[2:]
    pixels = torch.nn.functional.pad(image.flatten(3), (0, 1))  # the extra pixel is the outside
    undefined = y.isnan() | x.isnan()
    on_edge = (y == -1) | (x == -1)
    near = (y >= -1) & (y < height) & (x >= -1) & (x < width)
    if zero_edge:
        near = near & ~on_edge
    y, x = torch.where(near, y, 0.0), torch.where(near, x, 0.0)
    top, left = y.detach().floor(), x.detach().floor()
    total = torch.zeros_like(y).masked_fill(undefined, float("nan")).unsqueeze(2)
    for row, row_weight in ((top, top + 1 - y), (top + 1, y - top)):
        for column, column_weight in ((left, left + 1 - x), (left + 1, x - left)):
            inside = near & (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = torch.where(inside, row * width + column, height * width).long()
            value = pixels.gather(3, index.flatten(2).unsqueeze(2).expand(-1, -1, depth, -1))
            value = value.unflatten(3, y.shape[2:])
            # A sample on the edge has a slope but no value, whatever the border holds.
            value = value.masked_fill(on_edge.unsqueeze(2) & ~value.isfinite(), 0)
            total = total + value * (row_weight * column_weight).unsqueeze(2)
    return total


def near_whole_pixels(
    taps: Iterable[tuple[Tensor, Tensor]], offset: Tensor, distance: float
) -> Tensor:
    """From each tap's y and x as [N, groups, Ho, Wo], to [N, groups * taps * 2, Ho, Wo]."""
    positions = torch.stack([torch.stack(pair, dim=2) for pair in taps], dim=2).detach()
    gap = (positions - positions.round()).abs()
    lost = (offset != 0) & (offset.abs() < 1e-9)  # even in the reference's own sum
    close = ((gap > 0) & (gap < distance)) | lost.reshape(gap.shape)
    # Both axes, since at the edge of the image one axis decides the other's gradient too.
    return close.any(dim=3, keepdim=True).expand_as(close).flatten(1, 3)


def window_corners(call: WindowCall) -> tuple[Tensor, Tensor]:
    """The top and left of each output pixel's window, as [Ho, 1] and [Wo]."""
    top, left = (
        torch.arange(count, dtype=torch.float64, device="cpu") * stride - padding
        for count, stride, padding in zip(call.output_size, call.window.stride, call.window.padding)
    )
    return top[:, None], left
