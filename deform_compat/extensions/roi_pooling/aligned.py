"""Where the bins lie in mmcv's pooling: as in an aligned RoIAlign, but each is shifted."""

from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import MOST_POINTS, Sizes, as_sizes
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import untraced
from deform_compat.extensions.roi_pooling.layout import (
    Layout,
    Places,
    PoolTensors,
    bin_indices,
    image_numbers,
    make_layout,
    nan_unless_each_box_has_an_offset,
    offset_error,
    shifts_of,
    y_first,
)
from deform_compat.extensions.roi_pooling.rois import check_rois
from deform_compat.extensions.roi_pooling.taps import EdgeRule

_RULE = EdgeRule(margin=1.0, skips_outside=False, is_flat_at_pixels=False)


class Aligned(NamedTuple):
    output_size: Sizes
    spatial_scale: float  # From a box's coordinates to the input's pixels.
    sampling_ratio: int  # The samples on a bin's side. With 0 or less, there is one for each pixel.
    gamma: float  # An offset of 1 shifts a bin by this share of its box.


def lay_out(options: Aligned, tensors: PoolTensors) -> Layout:
    """The offset is [boxes, 2, rows, columns], as (x, y)."""
    input, rois, offset = tensors
    size = as_sizes("the output size", options.output_size, minimum=1, maximum=MOST_POINTS)
    check_rois(input, rois, size, options.spatial_scale, options.sampling_ratio)

    corners = rois.detach()[:, 1:].to(working_dtype(input.dtype)) * options.spatial_scale - 0.5
    box_start = y_first(corners[:, :2])
    box_size = y_first(corners[:, 2:] - corners[:, :2])
    with untraced():
        counts = torch.tensor(size, dtype=box_size.dtype, device=input.device)
    bin_size = box_size / counts
    side = options.sampling_ratio if options.sampling_ratio > 0 else None
    grid = (
        _one_for_each_pixel(box_size, counts) if side is None else torch.full_like(bin_size, side)
    )
    step = bin_size / grid.clamp(min=1)
    first = box_start + bin_indices(size, input.device) * bin_size + step / 2

    if offset is not None:
        with untraced():
            expected = (rois.shape[0], 2, *size)
            if tuple(offset.shape) != expected or not offset.is_floating_point():
                raise offset_error(offset, str(expected))
        shifts = shifts_of(offset.to(first.dtype), rois.shape[0], classes=1)
        first = first + options.gamma * box_size * shifts
        first = nan_unless_each_box_has_an_offset(first, tensors, may_have_spare_rows=False)

    image = image_numbers(tensors)[:, None, None, None]
    return make_layout(input, Places(first, step, grid, map=image, side=side), sets=1, rule=_RULE)


def _one_for_each_pixel(box_size: Tensor, counts: Tensor) -> Tensor:
    """The samples on a bin's side, where a box has ``counts`` bins on its own."""
    grid = (box_size / counts).ceil()
    # A runtime may multiply by 1 / 7 in place of dividing. For 21, that gives a little over 3.
    is_enough_with_one_less = ((grid - 1) * counts < box_size).logical_not()
    return (grid - is_enough_with_one_less.to(grid.dtype)).clamp(min=0)
