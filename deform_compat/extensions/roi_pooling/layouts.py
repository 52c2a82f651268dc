"""Where the bins lie in mmcv's pooling and in DCNv2's, and the pooling itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.core import arguments
from deform_compat.core.arguments import MOST_POINTS, Sizes, as_int, as_sizes
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import hidden_from_dynamo, private_autograd, viewable
from deform_compat.extensions.adapters import Named
from deform_compat.extensions.roi_pooling import bins
from deform_compat.extensions.roi_pooling.bins import Bins
from deform_compat.extensions.roi_pooling.rois import check_rois

_MMCV_RULE, _DCN_V2_RULE = (1.0, False), (0.5, True)  # the last two fields of Bins
_NAMES = ("input", "rois", "offset")


class Layout(NamedTuple):
    bins: Bins
    shape: tuple[int, ...]  # [boxes, classes, rows, columns, each class's channels]

    @property
    def output_shape(self) -> tuple[int, ...]:
        boxes, classes, rows, columns, depth = self.shape
        return boxes, classes * depth, rows, columns


Lay = Callable[[Tensor, Tensor, "Tensor | None"], Layout]  # from input, rois and offset


@hidden_from_dynamo
def pool(lay: Lay, input: Tensor, rois: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor]:
    """[boxes, channels, rows, columns], and the number of samples behind each value."""
    arguments.check_tensors(_NAMES, (input, rois, offset), optional=("offset",))
    layout = lay(viewable(input), viewable(rois), viewable(offset))
    means, count = bins.average(layout.bins)
    output, count = (
        values.view(layout.shape).movedim(4, 2).flatten(1, 2).to(input.dtype).contiguous()
        for values in (means, count[:, None].expand_as(means))
    )
    return output, count


@hidden_from_dynamo
def gradients(
    lay: Lay, input: Tensor, rois: Tensor, offset: Tensor | None, grad: Tensor
) -> tuple[Tensor, ...]:
    """Of the input, and of the offset if there is one, without the forward."""
    arguments.check_tensors(_NAMES, (input, rois, offset), optional=("offset",))
    with private_autograd():  # which undoes the layout
        leaves = [t.detach() for t in (input, offset) if t is not None]
        leaves = [t.requires_grad_(t.is_floating_point()) for t in leaves]
        maps, *shifts = leaves
        layout = lay(maps, rois, next(iter(shifts), None))
    arguments.check_like("grad_output", grad, input, layout.output_shape)
    with torch.no_grad():
        by_bin = grad.unflatten(1, (layout.shape[1], layout.shape[4])).movedim(2, 4).flatten(0, 3)
        found = bins.gradients(layout.bins, by_bin.to(layout.bins.table.dtype), offset is not None)
    laid = (layout.bins.table, layout.bins.first)[: len(leaves)]
    return torch.autograd.grad(laid, leaves, found[: len(leaves)])


def aligned(given: Named, input: Tensor, rois: Tensor, offset: Tensor | None) -> Layout:
    """mmcv's: aligned RoIAlign, with each bin shifted by ``gamma * offset`` box sizes."""
    sides = given["pooled_height"], given["pooled_width"]
    size = as_sizes("the output size", sides, 1, MOST_POINTS)
    scale, ratio, gamma = given["spatial_scale"], given["sampling_ratio"], given["gamma"]
    check_rois(input, rois, size, scale, ratio)
    corners = rois.detach()[:, 1:].to(working_dtype(input.dtype)) * scale - 0.5
    start, extent = _y_first(corners[:, :2]), _y_first(corners[:, 2:] - corners[:, :2])
    cell = extent / extent.new_tensor(size)
    grid = cell.ceil().clamp(min=0) if ratio <= 0 else torch.full_like(cell, ratio)
    step = cell / grid.clamp(min=1)
    first = start + _cells(size, input.device) * cell + step / 2
    if offset is not None:
        _check_offset(offset, offset.shape == (len(rois), 2, *size), f"{(len(rois), 2, *size)}")
        first = first + gamma * extent * offset.to(first.dtype).flip(1).movedim(1, 3)[:, None]
    maps = rois[:, 0].long().view(-1, 1, 1, 1)
    return _layout(input, 1, 1, (first, step, grid), maps, _MMCV_RULE)


def position_sensitive(given: Named, input: Tensor, rois: Tensor, offset: Tensor | None) -> Layout:
    """DCNv2's. A bin reads one of ``groups``² sets of channels, and one of ``parts``² offsets."""
    names = ("pooled_size", "sample_per_part", "group_size", "part_size")
    size, ratio, groups, parts = (as_int(name, given[name], 1, MOST_POINTS) for name in names)
    scale, gamma, channels = given["spatial_scale"], given["trans_std"], given["output_dim"]
    check_rois(input, rois, (size, size), scale, ratio)
    if input.shape[1] != as_int("output_dim", channels, 0) * groups**2:
        raise RuntimeError(
            f"input has {input.shape[1]} channels, expected output_dim * group_size ** 2 = "
            f"{channels} * {groups**2}"
        )
    corners = rois.detach()[:, 1:].to(working_dtype(input.dtype))
    corners = (corners.abs() + 0.5).floor() * corners.sign()  # halves go away from zero, as in C
    start = _y_first(corners[:, :2]) * scale - 0.5
    end = (_y_first(corners[:, 2:]) + 1) * scale - 0.5
    extent, cells, classes = (end - start).clamp(min=0.1), _cells((size, size), input.device), 1
    cell = extent / size
    first = start + cells * cell
    if offset is not None:
        classes = offset.shape[1] // 2 if offset.dim() == 4 else 0
        fits = classes > 0 and offset.shape[1:] == (2 * classes, parts, parts)
        _check_offset(
            offset,
            fits and len(offset) >= len(rois) and channels % classes == 0,  # spare rows go unread
            f"({len(rois)}, 2 * classes, {parts}, {parts}), where classes divides {channels}",
        )
        part = cells * parts // size
        shifts = offset[: len(rois), :, part[..., 0], part[..., 1]].to(first.dtype)
        first = first + shifts.unflatten(1, (classes, 2)).flip(2).movedim(2, 4) * gamma * extent
    group = cells * groups // size
    maps = rois[:, 0].long().view(-1, 1) * classes + torch.arange(classes, device=input.device)
    maps = (maps[:, :, None, None] * groups + group[..., 0]) * groups + group[..., 1]
    step, grid = cell / ratio, torch.full_like(cell, ratio)
    return _layout(input, classes, groups**2, (first, step, grid), maps, _DCN_V2_RULE)


def _y_first(pairs: Tensor) -> Tensor:
    """From each box's (x, y), to [boxes, 1, 1, 1, 2]."""
    return pairs.flip(1).view(-1, 1, 1, 1, 2)


def _cells(size: Sizes, device: torch.device) -> Tensor:
    """Each bin's row and column, as [rows, columns, 2]."""
    axes = [torch.arange(count, device=device) for count in size]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=2)


def _check_offset(offset: Tensor, fits: bool, expected: str) -> None:
    if not fits or not offset.is_floating_point():
        raise RuntimeError(
            f"offset is {offset.dtype} in shape {tuple(offset.shape)}, expected floats in shape "
            f"{expected}"
        )


def _layout(input: Tensor, classes: int, sets: int, places: Any, maps: Tensor, rule: Any) -> Layout:
    """``places`` broadcast to the first of them: [boxes, classes, rows, columns, 2]."""
    (first, step, grid), (images, channels, height, width) = places, input.shape
    depth = channels // (classes * sets)
    flat = input.flatten()  # for a contiguous gradient; operators/safe_gradients.py says why
    pixels = flat.view(images * classes, depth, sets * height * width).transpose(1, 2)
    table = first.new_zeros(pixels.shape[0] * pixels.shape[1] + 1, depth)
    table[:-1].view(pixels.shape).copy_(pixels)
    shape = (*first.shape[:4], depth)
    base = maps.expand(first.shape[:4]).flatten() * (height * width)
    first, step, grid = [t.expand_as(first).flatten(0, 3) for t in (first, step, grid.long())]
    found = Bins(table, first, step, grid, base, (height, width), *rule)
    return Layout(found, shape)
