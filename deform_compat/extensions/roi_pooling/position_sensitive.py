"""Where the bins lie in DCNv2's pooling, in which a bin's place decides which channels it reads."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deform_compat.core.arguments import MOST_POINTS, as_int
from deform_compat.core.dtypes import dtype_name, working_dtype
from deform_compat.core.torch_state import constant_under_dynamo, untraced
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

_RULE = EdgeRule(margin=0.5, skips_outside=True, is_flat_at_pixels=True)
_SMALLEST_BOX = 0.1  # In pixels, as upstream has it.


class PositionSensitive(NamedTuple):
    """The fields have upstream's names and order."""

    no_trans: bool  # Whether the offset goes unused.
    spatial_scale: float  # From a box's coordinates to the input's pixels.
    output_dim: int  # The output's channels.
    group_size: int  # A box has this many groups a side, each with its own set of channels.
    pooled_size: int  # A box has this many bins a side.
    part_size: int  # A box has this many parts a side, each with its own offset.
    sample_per_part: int  # A bin has this many samples a side.
    trans_std: float  # An offset of 1 shifts a bin by this share of its box.


def lay_out(options: PositionSensitive, tensors: PoolTensors) -> Layout:
    """The offset is [boxes, 2 * classes, parts, parts], as (x, y) for each class of channels."""
    input, rois, offset = tensors
    size = as_int("pooled_size", options.pooled_size, 1, MOST_POINTS)
    samples = as_int("sample_per_part", options.sample_per_part, 1, MOST_POINTS)
    groups = as_int("group_size", options.group_size, 1, MOST_POINTS)
    parts = as_int("part_size", options.part_size, 1, MOST_POINTS)
    check_rois(input, rois, (size, size), options.spatial_scale, samples)
    with untraced():
        channels = input.shape[1]
    if channels != as_int("output_dim", options.output_dim, minimum=0) * groups**2:
        raise RuntimeError(
            f"input has {channels} channels, expected output_dim * group_size ** 2 = "
            f"{options.output_dim} * {groups**2}"
        )

    corners = _rounded_as_in_c(rois.detach()[:, 1:].to(working_dtype(input.dtype)))
    box_start = y_first(corners[:, :2]) * options.spatial_scale - 0.5
    box_end = (y_first(corners[:, 2:]) + 1) * options.spatial_scale - 0.5
    box_size = (box_end - box_start).clamp(min=_SMALLEST_BOX)
    bin_size = box_size / size
    first = box_start + bin_indices((size, size), input.device) * bin_size

    classes = 1
    if offset is not None:
        with untraced():
            classes = _count_classes(offset, rois.shape[0], parts, options.output_dim)
            parts_of_bins = _part_of_each_bin(size, parts, dtype_name(first.dtype))
            part = torch.tensor(parts_of_bins, device=input.device)
        boxes = torch.arange(rois.shape[0], device=input.device)
        by_bin = offset.index_select(0, boxes).index_select(2, part).index_select(3, part)
        shifts = shifts_of(by_bin.to(first.dtype), rois.shape[0], classes)
        first = first + shifts * options.trans_std * box_size
        first = nan_unless_each_box_has_an_offset(first, tensors, may_have_spare_rows=True)

    # The maps are numbered by image, class, the group's row and the group's column.
    image = image_numbers(tensors)[:, None]
    image_and_class = image * classes + torch.arange(classes, device=input.device)
    # Here upstream multiplies before it divides, so its floats agree with these integers.
    with untraced():
        group = torch.tensor([index * groups // size for index in range(size)], device=input.device)
    places = Places(
        first=first,
        step=bin_size / samples,
        grid=torch.full_like(bin_size, samples),
        map=(image_and_class[:, :, None, None] * groups + group[:, None]) * groups + group,
        side=samples,
    )
    return make_layout(input, places, sets=groups**2, rule=_RULE)


@constant_under_dynamo
def _part_of_each_bin(size: int, parts: int, dtype: str) -> list[int]:
    """Along one side. It is rounded as upstream rounds it, since trained weights depend on that.

    Upstream divides first, in floats, so a bin at the start of a part may get the part before. In
    float32, 13 / 22 * 22 is below 13. NumPy does this, since a device may divide less exactly.
    """
    bins = np.arange(size, dtype=dtype)
    return [int(part) for part in np.floor(bins / size * parts)]


def _rounded_as_in_c(values: Tensor) -> Tensor:
    """Halves go away from zero, where ``torch.round`` would take them to an even number."""
    return (values.abs() + 0.5).floor() * values.sign()


def _count_classes(offset: Tensor, boxes: int, parts: int, channels: int) -> int:
    """It checks the offset too, which may have spare rows that go unread."""
    classes = offset.shape[1] // 2 if offset.dim() == 4 else 0
    if (
        classes == 0
        or offset.shape[1:] != (2 * classes, parts, parts)
        or offset.shape[0] < boxes
        or channels % classes != 0
        or not offset.is_floating_point()
    ):
        expected = f"({boxes}, 2 * classes, {parts}, {parts}), where classes divides {channels}"
        raise offset_error(offset, expected)
    return classes
