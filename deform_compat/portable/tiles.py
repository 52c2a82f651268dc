"""Cuts a call into pieces whose samples fit in a bounded buffer.

A *run* is a stretch of the batch whose images share one table. A *tile* is a block of output
pixels in all the images of a run. A run has several images only if they fit in one tile.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple

from torch import Tensor

from deform_compat.core.arguments import Sizes
from deform_compat.core.cutting import even_slices
from deform_compat.core.device import device_of
from deform_compat.operators.base import CallT, Place


@dataclass
class Tile(Generic[CallT]):
    call: CallT  # It has the run's images, and the tile's positions and scales.
    table: Tensor
    origin: Sizes  # Its first output pixel.
    place: Place  # Its index in the whole call's output, positions and scales.


@dataclass
class Run(Generic[CallT]):
    call: CallT  # It has the run's images. Its other tensors are not cut.
    table: Tensor
    images: slice
    tiles: Iterator[Tile[CallT]]


class Cuts(NamedTuple):
    runs: list[slice]  # Of the batch.
    blocks: list[Place]  # Of the output's pixels. Each is a tile in every run.


def cut(input: Tensor, output_size: Sizes, values_per_pixel: int) -> Cuts:
    """``values_per_pixel`` is how much of the buffer one output pixel takes."""
    budget = device_of(input).tile_values(input.device)
    tile_pixels = max(budget // values_per_pixel, 1)

    images_per_tile = tile_pixels // math.prod(output_size)
    image_values = max(input.shape[1:].numel(), 1)
    images_per_table = budget // image_values
    run_images = max(min(images_per_tile, images_per_table), 1)

    # A tile takes whole rows if it can, and otherwise a part of one row.
    slices_by_axis = []
    for axis, length in enumerate(output_size):
        pixels_per_step = math.prod(output_size[axis + 1 :])
        steps_per_tile = max(tile_pixels // pixels_per_step, 1)
        slices_by_axis.append(even_slices(length, steps_per_tile))
    return Cuts(
        runs=even_slices(input.shape[0], run_images),
        blocks=list(itertools.product(*slices_by_axis)),
    )
