"""OpenMMLab's two RoI operators that take each bin's maximum. torchvision has neither.

Each forward also writes where it found the maxima, since its backward is not given the maps.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from deform_compat.core.arguments import Sizes, as_int, check_like, check_tensors
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.tensor_kinds import is_ordinary_eager
from deform_compat.core.torch_state import hidden_from_dynamo
from deform_compat.extensions.detection.devices import for_torchvision
from deform_compat.extensions.detection.regions import (
    MOST_ELEMENTS,
    RoiAlign,
    check_pooling,
)

_NOWHERE = -1  # The place of the maximum of an empty bin.
_LOWEST_ON_A_CPU = -10000  # mmcv's maximum of no samples. Elsewhere it is the lowest number.


class Places(NamedTuple):
    """The coordinates of each bin's greatest sample. Both have the output's shape."""

    y: Tensor
    x: Tensor


def pool_forward(
    input: Tensor, rois: Tensor, size: Sizes, scale: float, output: Tensor, argmax: Tensor
) -> None:
    """RoIPool. It overwrites both buffers.

    torchvision rounds a box before it divides it into bins, and OpenMMLab rounds each bin. So each
    bin goes to torchvision as a box of its own.
    """
    check_pooling(input, rois, output, RoiAlign(size, scale, 1, aligned=False))
    _check_argmax(argmax, output)
    bins = _bins_as_boxes(rois, size, scale, input.shape[2:]).to(input.device)
    maps, bins = for_torchvision("roi_pool", input, bins)
    maxima, places = torch.ops.torchvision.roi_pool(maps, bins, 1.0, 1, 1)
    channels_last = (rois.shape[0], *size, input.shape[1])
    output.copy_(maxima.view(channels_last).permute(0, 3, 1, 2))
    argmax.copy_(places.view(channels_last).permute(0, 3, 1, 2))


def pool_backward(grad_output: Tensor, rois: Tensor, argmax: Tensor, grad_input: Tensor) -> None:
    """Adds to ``grad_input``."""
    check_tensors(("grad_output",), (grad_output,))
    options = RoiAlign(tuple(grad_output.shape[2:]), 0.0, 1, aligned=False)
    check_pooling(grad_input, rois, grad_output, options, "grad_input", "grad_output")
    _check_argmax(argmax, grad_output)
    pixels = grad_input.shape[2] * grad_input.shape[3]
    # The kernel takes these for addresses.
    if is_ordinary_eager((argmax,)) and ((argmax < _NOWHERE) | (argmax >= pixels)).any():
        raise RuntimeError(f"argmax must hold -1 or a place among {pixels} pixels")
    grad_output, rois = for_torchvision("_roi_pool_backward", grad_output, rois)
    argmax = argmax.to(rois.device).contiguous()
    gradient = torch.ops.torchvision._roi_pool_backward(
        grad_output.contiguous(), rois, argmax, 1.0, *options.output_size, *grad_input.shape
    )
    grad_input.add_(gradient.to(grad_input.device))


@hidden_from_dynamo  # It would compile the loop again for each box's number of samples.
def align_forward(
    input: Tensor, rois: Tensor, options: RoiAlign, output: Tensor, places: Places
) -> None:
    """RoIAlign with the maximum in place of the mean. It overwrites ``output`` and ``places``.

    torchvision takes the samples, as bins of one sample each. Boxes differ in their numbers of
    samples, so it takes one box at a time.
    """
    import torchvision

    check_pooling(input, rois, output, options)
    _check_places(places, output)
    maps, rois = for_torchvision("roi_align", input, rois)
    maps = maps.contiguous()  # Or else it would be copied for each box.
    (rows, columns), scale, ratio, aligned = options
    corners = rois[:, 1:] * scale - (0.5 if aligned else 0.0)
    sides = corners[:, 2:] - corners[:, :2]
    if not aligned:
        sides = sides.clamp(min=1)
    grids = (sides / sides.new_tensor((columns, rows))).ceil()
    if ratio > 0:
        grids.fill_(ratio)
    lowest = torch.finfo(output.dtype).min
    output.fill_(_LOWEST_ON_A_CPU if output.is_cpu else lowest)
    places.y.fill_(_NOWHERE)
    places.x.fill_(_NOWHERE)
    for box, (across, down) in enumerate(grids.long().tolist()):
        if min(across, down, maps.shape[1]) <= 0:
            continue
        size = (rows * down, columns * across)
        as_int("the number of samples in a box", maps.shape[1] * math.prod(size), 0, MOST_ELEMENTS)
        samples = torchvision.ops.roi_align(maps, rois[box : box + 1], size, scale, 1, aligned)
        maxima, found = max_pool2d(samples[0], (down, across), return_indices=True)
        output[box] = maxima
        places.y[box] = _sample_at(found // size[1], corners[box, 1], sides[box, 1] / size[0])
        places.x[box] = _sample_at(found % size[1], corners[box, 0], sides[box, 0] / size[1])


def align_backward(
    grad_output: Tensor, rois: Tensor, options: RoiAlign, places: Places, grad_input: Tensor
) -> None:
    """Adds each bin's gradient to the four pixels around its greatest sample."""
    check_pooling(grad_input, rois, grad_output, options, "grad_input", "grad_output")
    _check_places(places, grad_output)
    _, channels, height, width = grad_input.shape
    dtype = working_dtype(grad_input.dtype)
    y, x = places.y.to(dtype), places.x.to(dtype)
    is_inside = (y > _NOWHERE) & (y <= height) & (x >= -1) & (x <= width)
    grad = torch.where(is_inside, grad_output.to(dtype), 0)
    image = rois[:, 0].long()[:, None, None, None]
    channel = torch.arange(channels, device=rois.device)[:, None, None]
    gradient = torch.zeros_like(grad_input, dtype=dtype)
    for row, row_share in _neighbours(y, height):
        for column, column_share in _neighbours(x, width):
            share = grad * row_share * column_share
            gradient.index_put_((image, channel, row, column), share, accumulate=True)
    grad_input.add_(gradient)


def _sample_at(number: Tensor, start: Tensor, step: Tensor) -> Tensor:
    """It is summed in torchvision's order, so that both agree on whether it is off the map."""
    return start + number * step + 0.5 * step


def _neighbours(coordinate: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, the pixel on either side and its share."""
    coordinate = coordinate.nan_to_num().clamp(0, length - 1)
    before = coordinate.long()
    fraction = coordinate - before
    return [(before, 1 - fraction), ((before + 1).clamp(max=length - 1), fraction)]


def _bins_as_boxes(rois: Tensor, size: Sizes, scale: float, map_size: Sizes) -> Tensor:
    """A row for each bin of each box: its image, and its first and last column and row."""
    rois = rois.detach().cpu().to(working_dtype(rois.dtype))  # Some devices have no float64.
    top, bottom = _spans(rois[:, 2], rois[:, 4], scale, size[0], map_size[0])
    left, right = _spans(rois[:, 1], rois[:, 3], scale, size[1], map_size[1])
    image = rois[:, 0, None, None].float()
    fields = (image, left[:, None], top[:, :, None], right[:, None], bottom[:, :, None])
    return torch.stack(torch.broadcast_tensors(*fields), dim=-1).view(-1, 5)


def _spans(
    first: Tensor, last: Tensor, scale: float, bins: int, length: int
) -> tuple[Tensor, Tensor]:
    """Along one axis, each bin's first and last pixel. Those of an empty bin are off the map."""
    start = first[:, None] * scale
    step = ((last[:, None] + 1) * scale - start) / bins
    # CUDA rounds this product and sum only once. Twice would move some edges by a whole pixel.
    edges = (torch.arange(bins + 1) * step.double() + start.double()).float()
    begin = edges[:, :-1].floor().clamp(0, length)
    end = edges[:, 1:].ceil().clamp(0, length)
    is_empty = (end <= begin) | (step <= 0)
    return begin.masked_fill(is_empty, -1), (end - 1).masked_fill(is_empty, -1)


def _check_argmax(argmax: Tensor, pooled: Tensor) -> None:
    check_tensors(("input", "argmax"), (pooled, argmax))
    if argmax.dtype != torch.int32 or argmax.shape != pooled.shape:
        raise RuntimeError(
            f"argmax must be int32 in shape {tuple(pooled.shape)}, got {argmax.dtype} in shape "
            f"{tuple(argmax.shape)}"
        )


def _check_places(places: Places, pooled: Tensor) -> None:
    check_like("argmax_y", places.y, pooled)
    check_like("argmax_x", places.x, pooled)
