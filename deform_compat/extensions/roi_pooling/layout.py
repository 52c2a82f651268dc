"""Turns the places of a pooling's bins into the flat list that bins.py averages."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import Sizes
from deform_compat.extensions.roi_pooling.bins import Bins, EdgeRule


class PoolTensors(NamedTuple):
    input: Tensor  # [images, channels, height, width]
    rois: Tensor  # [boxes, 5], as (image, left, top, right, bottom)
    offset: Tensor | None


class Places(NamedTuple):
    """Where each bin's samples lie. Pairs are (y, x), and ``Bins`` describes the first three."""

    first: Tensor  # [boxes, classes, rows, columns, 2]. The others broadcast to it.
    step: Tensor
    grid: Tensor
    map: Tensor  # The number of the map that a bin reads. It lacks the last axis.


class Layout(NamedTuple):
    bins: Bins  # In the order of the next four fields.
    boxes: int
    classes: int
    rows: int
    columns: int
    depth: int  # The channels of each class.

    def output_shape(self) -> tuple[int, ...]:
        return self.boxes, self.classes * self.depth, self.rows, self.columns

    def as_output(self, by_bin: Tensor) -> Tensor:
        """From [bins, depth] to the output's shape."""
        values = by_bin.view(self.boxes, self.classes, self.rows, self.columns, self.depth)
        return values.movedim(4, 2).flatten(1, 2)

    def by_bin(self, output: Tensor) -> Tensor:
        """The reverse of ``as_output``."""
        by_class: Tensor = output.unflatten(1, (self.classes, self.depth))
        return by_class.movedim(2, 4).flatten(0, 3)


def make_layout(input: Tensor, places: Places, sets: int, rule: EdgeRule) -> Layout:
    """The input's channels are [classes, depth, sets]. A map is one set of a class of an image."""
    images, channels, height, width = input.shape
    boxes, classes, rows, columns, _ = places.first.shape
    depth = channels // (classes * sets)

    # Flattening gives the input a contiguous gradient. operators/safe_gradients.py says why.
    flat = input.flatten()
    pixels = flat.view(images * classes, depth, sets * height * width).transpose(1, 2)
    table = places.first.new_zeros(pixels.shape[0] * pixels.shape[1] + 1, depth)
    table[:-1].view(pixels.shape).copy_(pixels)

    def for_each_bin(pairs: Tensor) -> Tensor:
        return pairs.expand_as(places.first).flatten(0, 3)

    bins = Bins(
        table=table,
        first=for_each_bin(places.first),
        step=for_each_bin(places.step),
        grid=for_each_bin(places.grid.long()),
        base=places.map.expand(boxes, classes, rows, columns).flatten() * (height * width),
        map_size=(height, width),
        rule=rule,
    )
    return Layout(bins, boxes, classes, rows, columns, depth)


def y_first(pairs: Tensor) -> Tensor:
    """From each box's (x, y) to its (y, x), as [boxes, 1, 1, 1, 2]."""
    return pairs.flip(1).view(-1, 1, 1, 1, 2)


def bin_indices(size: Sizes, device: torch.device) -> Tensor:
    """Each bin's row and column, as [rows, columns, 2]."""
    axes = [torch.arange(count, device=device) for count in size]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=2)


def offset_error(offset: Tensor, expected_shape: str) -> RuntimeError:
    return RuntimeError(
        f"offset is {offset.dtype} in shape {tuple(offset.shape)}, expected floats in shape "
        f"{expected_shape}"
    )
