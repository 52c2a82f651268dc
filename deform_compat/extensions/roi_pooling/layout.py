"""Turns the places of a pooling's bins into the flat list that bins.py averages."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import Sizes
from deform_compat.core.torch_state import is_exporting, untraced
from deform_compat.extensions.roi_pooling.taps import Bins, EdgeRule


class PoolTensors(NamedTuple):
    input: Tensor  # [images, channels, height, width]
    rois: Tensor  # [boxes, 5], as (image, left, top, right, bottom)
    offset: Tensor | None


class Places(NamedTuple):
    """Where each bin's samples lie. Pairs are (y, x), and ``Bins`` describes all but ``map``."""

    first: Tensor  # [boxes, classes, rows, columns, 2]. The other tensors broadcast to it.
    step: Tensor
    grid: Tensor
    map: Tensor  # The number of the map that a bin reads. It lacks the last axis.
    side: int | None


class Layout(NamedTuple):
    bins: Bins  # In the order of the next four fields.
    boxes: int
    classes: int
    rows: int
    columns: int
    depth: int  # The channels of each class.

    def output_shape(self) -> tuple[int, ...]:
        return self.boxes, self.classes * self.depth, self.rows, self.columns

    def by_bin(self, output: Tensor) -> Tensor:
        """The reverse of ``as_output``."""
        by_class: Tensor = output.unflatten(1, (self.classes, self.depth))
        return by_class.movedim(2, 4).flatten(0, 3)


def as_output(layout: Layout, by_bin: Tensor) -> Tensor:
    """From [bins, depth] to the output's shape."""
    values = by_bin.reshape(layout.boxes, layout.classes, layout.rows, layout.columns, layout.depth)
    channels = layout.classes * layout.depth
    return values.permute(0, 1, 4, 2, 3).reshape(
        layout.boxes, channels, layout.rows, layout.columns
    )


def make_layout(input: Tensor, places: Places, sets: int, rule: EdgeRule) -> Layout:
    """The input's channels are [classes, depth, sets]. A map is one set of a class of an image."""
    images, _, height, width = input.shape
    boxes = places.first.shape[0]
    with untraced():  # These are constants of a graph.
        _, classes, rows, columns, _ = places.first.shape
        depth = input.shape[1] // (classes * sets)

    # Flattening gives the input a contiguous gradient. operators/safe_gradients.py says why.
    flat = input.flatten()
    pixels = flat.view(images * classes, depth, sets * height * width).transpose(1, 2)

    def for_each_bin(pairs: Tensor) -> Tensor:
        return pairs.expand_as(places.first).flatten(0, 3)

    bins = Bins(
        table=_table_of(pixels, places.first.dtype),
        first=for_each_bin(places.first),
        step=for_each_bin(places.step),
        grid=for_each_bin(places.grid.long()),
        base=places.map.expand(boxes, classes, rows, columns).flatten() * (height * width),
        map_size=(height, width),
        side=places.side,
        rule=rule,
    )
    return Layout(bins, boxes, classes, rows, columns, depth)


def _table_of(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """From [maps, pixels, depth] to a row for each pixel, and then a row of zeros."""
    if is_exporting():  # Few formats can write into a part of a tensor.
        return functional.pad(pixels.to(dtype).flatten(0, 1), (0, 0, 0, 1))
    maps, count, depth = pixels.shape
    table = pixels.new_zeros(maps * count + 1, depth, dtype=dtype)
    table[:-1].view(pixels.shape).copy_(pixels)
    return table


def y_first(pairs: Tensor) -> Tensor:
    """From each box's (x, y) to its (y, x), as [boxes, 1, 1, 1, 2]."""
    return torch.stack([pairs[:, 1], pairs[:, 0]], dim=1)[:, None, None, None]


def shifts_of(offset: Tensor, boxes: int, classes: int) -> Tensor:
    """From [boxes, classes * 2, rows, columns] as (x, y), to the shape of ``Places.first``."""
    with untraced():
        _, _, rows, columns = offset.shape
    by_class = offset.reshape(boxes, classes, 2, rows, columns)
    return torch.stack([by_class[:, :, 1], by_class[:, :, 0]], dim=4)


def image_numbers(tensors: PoolTensors) -> Tensor:
    """Each box's image. A graph cannot refuse a box that names none, and has -1 for it."""
    index = tensors.rois.detach()[:, 0]
    if not is_exporting():
        return index.long()
    exists = torch.logical_and((index < 0).logical_not(), index < tensors.input.shape[0])
    return index.long().masked_fill(exists.logical_not(), -1)


def nan_unless_each_box_has_an_offset(
    first: Tensor, tensors: PoolTensors, may_have_spare_rows: bool
) -> Tensor:
    """In a graph, one row of offsets would otherwise serve all the boxes."""
    if not is_exporting() or tensors.offset is None:
        return first
    offsets, boxes = [
        torch.ones_like(line, dtype=first.dtype).sum()
        for line in (tensors.offset[:, 0, 0, 0], tensors.rois[:, 0])
    ]
    spare = offsets - boxes
    zero_or_negative = spare.clamp(max=0) if may_have_spare_rows else 0 - spare.abs()
    return first + zero_or_negative.sqrt()


def bin_indices(size: Sizes, device: torch.device) -> Tensor:
    """Each bin's row and column, as [rows, columns, 2]."""
    axes = [torch.arange(count, device=device) for count in size]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=2)


def offset_error(offset: Tensor, expected_shape: str) -> RuntimeError:
    return RuntimeError(
        f"offset is {offset.dtype} in shape {tuple(offset.shape)}, expected floats in shape "
        f"{expected_shape}"
    )
