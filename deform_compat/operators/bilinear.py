"""The references' sampling. No back end uses it."""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from deform_compat.operators.window import WindowCall


def bilinear(image: Tensor, position: Sequence[Tensor], zero_edge: bool) -> Tensor:
    """Samples [N, groups, D, H, W] at (y, x) as [N, groups, Ho, Wo]. Likewise for other ranks."""
    depth, *size = image.shape[2:]
    pixels = torch.nn.functional.pad(image.flatten(3), (0, 1))  # the extra pixel is the outside
    at = torch.stack(list(position), dim=-1)
    lengths = torch.tensor(size, dtype=at.dtype, device=at.device)
    on_edge, near = (at == -1).any(-1), ((at >= -1) & (at < lengths)).all(-1)
    if zero_edge:
        near = near & ~on_edge
    total = torch.zeros_like(at[..., 0]).masked_fill(at.isnan().any(-1), math.nan).unsqueeze(2)
    at = torch.where(near.unsqueeze(-1), at, 0.0)
    first = at.detach().floor()
    for corner in itertools.product((0, 1), repeat=len(size)):
        inside, index, weight = near, torch.zeros_like(first[..., 0]), torch.ones_like(at[..., 0])
        for start, here, step, length in zip(first.unbind(-1), at.unbind(-1), corner, size):
            inside = inside & (start + step >= 0) & (start + step < length)
            index = index * length + start + step
            weight = weight * (here - start if step else start + 1 - here)
        index = torch.where(inside, index, math.prod(size)).long()
        value = pixels.gather(3, index.flatten(2).unsqueeze(2).expand(-1, -1, depth, -1))
        value = value.unflatten(3, near.shape[2:])
        # A sample on the edge has a slope but no value, whatever the border holds.
        value = value.masked_fill(on_edge.unsqueeze(2) & ~value.isfinite(), 0)
        total = total + value * weight.unsqueeze(2)
    return total


def near_whole_pixels(taps: Iterable[Sequence[Tensor]], offset: Tensor, distance: float) -> Tensor:
    """From each tap's y and x as [N, groups, Ho, Wo], to [N, groups * taps * 2, Ho, Wo]."""
    positions = torch.stack([torch.stack(list(tap), dim=2) for tap in taps], dim=2).detach()
    gap = (positions - positions.round()).abs()
    lost = (offset != 0) & (offset.abs() < 1e-9)  # even in the reference's own sum
    close = ((gap > 0) & (gap < distance)) | lost.reshape(gap.shape)
    # Both axes, since at the edge of the image one axis decides the other's gradient too.
    return close.any(dim=3, keepdim=True).expand_as(close).flatten(1, 3)


def window_corners(call: WindowCall) -> list[Tensor]:
    """The top and left of each output pixel's window, as [Ho, 1] and [Wo]."""
    axes = zip(call.output_size, call.window.stride, call.window.padding)
    lines = [torch.arange(n, dtype=torch.float64, device="cpu") * s - p for n, s, p in axes]
    return [line.reshape(-1, *[1] * (len(lines) - 1 - axis)) for axis, line in enumerate(lines)]
