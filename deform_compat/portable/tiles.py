"""Cuts a call into pieces whose samples fit in a bounded buffer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from deform_compat.core.arguments import Sizes
from deform_compat.core.device import device_of
from deform_compat.operators.table import BORDER
from deform_compat.operators.window import WindowCall

_VALUES_PER_SAMPLE = 16  # coordinates, rows and weights


def tile_budget(like: torch.Tensor) -> int:
    return device_of(like).tile_values(like.device)


class Tile(NamedTuple):
    rows: slice
    columns: slice

    @property
    def origin(self) -> Sizes:
        return self.rows.start, self.columns.start


class Tiling:
    def __init__(self, call: WindowCall, channels: int, groups: int, outputs: int) -> None:
        budget = tile_budget(call.input)
        per_pixel = call.taps * (channels + _VALUES_PER_SAMPLE * groups) + outputs
        pixels = max(budget // per_pixel, 1)
        height, width = call.image_size
        table_rows = (height + 2 * BORDER) * (width + 2 * BORDER)
        self._batch = call.input.shape[0]
        self._rows, self._columns = call.output_size
        whole_images = pixels // (self._rows * self._columns)
        self._image_step = max(min(whole_images, budget // (table_rows * channels)), 1)
        self._row_step = max(pixels // self._columns, 1)
        self._column_step = pixels
        fits = self._image_step * groups * table_rows < 2**31
        self.index_dtype = torch.int32 if fits else torch.int64

    def image_runs(self) -> Iterator[slice]:
        """Images that share one table."""
        return even_slices(self._batch, self._image_step)

    def tiles(self) -> Iterator[Tile]:
        for rows in even_slices(self._rows, self._row_step):
            for columns in even_slices(self._columns, self._column_step):
                yield Tile(rows, columns)


def even_slices(length: int, longest: int) -> Iterator[slice]:
    count = -(-length // longest)
    return (slice(length * i // count, length * (i + 1) // count) for i in range(count))
