"""The sampling that the references share. No back end uses it."""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import Sizes
from deform_compat.operators.window import WindowCall

# An offset below this may vanish when it is added to a position, even in float64.
_TINY_OFFSET = 1e-9


def bilinear(image: Tensor, position: Sequence[Tensor], zero_edge: bool) -> Tensor:
    """Samples an image that is surrounded by zeros. H and W stand for 1 to 3 axes.

    Args:
        image: [N, groups, D, H, W].
        position: y and x in pixels, each as [N, groups, Ho, Wo].
        zero_edge: whether a sample at exactly -1 has no slope.

    Returns:
        [N, groups, D, Ho, Wo], with NaN where the position is NaN.
    """
    depth = image.shape[2]
    size = tuple(image.shape[3:])
    pixels = functional.pad(image.flatten(3), (0, 1))  # The extra pixel stands for the outside.
    outside = math.prod(size)
    points = torch.stack(list(position), dim=-1)
    lengths = torch.tensor(size, dtype=points.dtype, device=points.device)
    is_on_edge = (points == -1).any(-1)
    is_near = ((points >= -1) & (points < lengths)).all(-1)
    if zero_edge:
        is_near = is_near & ~is_on_edge

    zeros = torch.zeros_like(points[..., 0])
    total = zeros.masked_fill(points.isnan().any(-1), math.nan).unsqueeze(2)
    points = torch.where(is_near.unsqueeze(-1), points, 0.0)  # So all that follows is finite.
    floors = points.detach().floor()
    for corner in itertools.product((0, 1), repeat=len(size)):
        index, weight = _read_of_corner(corner, points, floors, is_near, size, outside)
        value = pixels.gather(3, index.flatten(2).unsqueeze(2).expand(-1, -1, depth, -1))
        value = value.unflatten(3, is_near.shape[2:])
        # A sample on the edge has a slope but no value, even if the pixel beside it is not finite.
        value = value.masked_fill(is_on_edge.unsqueeze(2) & ~value.isfinite(), 0)
        total = total + value * weight.unsqueeze(2)
    return total


def _read_of_corner(
    corner: Sizes, points: Tensor, floors: Tensor, is_near: Tensor, size: Sizes, outside: int
) -> tuple[Tensor, Tensor]:
    """The flat index and the weight of one of the pixels around each point.

    For each axis, ``corner`` has 0 for the pixel at or before the point, or 1 for the next pixel.
    """
    is_inside = is_near
    index = torch.zeros_like(floors[..., 0])
    weight = torch.ones_like(points[..., 0])
    for floor, point, step, length in zip(floors.unbind(-1), points.unbind(-1), corner, size):
        is_inside = is_inside & (floor + step >= 0) & (floor + step < length)
        index = index * length + floor + step
        share = point - floor if step == 1 else floor + 1 - point
        weight = weight * share
    return torch.where(is_inside, index, outside).long(), weight


def near_whole_pixels(taps: Iterable[Sequence[Tensor]], offset: Tensor, distance: float) -> Tensor:
    """Marks the offsets of samples that rounding could move across a whole pixel.

    ``taps`` gives each tap's y and x as [N, groups, Ho, Wo]. Both ``offset`` and the result are
    [N, groups * taps * 2, Ho, Wo].
    """
    by_tap = [torch.stack(list(tap), dim=2) for tap in taps]
    positions = torch.stack(by_tap, dim=2).detach()  # [N, groups, taps, 2, Ho, Wo]
    gap = (positions - positions.round()).abs()
    is_tiny = (offset != 0) & (offset.abs() < _TINY_OFFSET)
    is_close = ((gap > 0) & (gap < distance)) | is_tiny.reshape(gap.shape)
    # Both axes are marked, since at the edge of the image one decides the other's gradient too.
    return is_close.any(dim=3, keepdim=True).expand_as(is_close).flatten(1, 3)


def window_corners(call: WindowCall) -> list[Tensor]:
    """The top and left of each output pixel's window, as [Ho, 1] and [Wo]."""
    axes = zip(call.output_size, call.window.stride, call.window.padding)
    lines = [
        torch.arange(count, dtype=torch.float64, device="cpu") * stride - padding
        for count, stride, padding in axes
    ]
    corners = []
    for axis, line in enumerate(lines):
        later_axes = [1] * (len(lines) - 1 - axis)
        corners.append(line.reshape(-1, *later_axes))
    return corners
