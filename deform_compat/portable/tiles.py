"""Cuts a call into pieces whose samples fit in a bounded buffer."""

import itertools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from deform_compat.core.device import device_of

Block = Sequence[slice]


def tile_budget(like: Tensor) -> int:
    return device_of(like).tile_values(like.device)


def cut(image: Tensor, size: Sequence[int], per_pixel: int) -> tuple[list[slice], list[Block]]:
    """Runs of images that share a table, and the tiles of an output of this size."""
    budget = tile_budget(image)
    pixels = max(budget // per_pixel, 1)
    images = min(pixels // math.prod(size), budget // max(image.shape[1:].numel(), 1))
    steps = [max(pixels // math.prod(size[axis + 1 :]), 1) for axis in range(len(size))]
    tiles = itertools.product(*map(even_slices, size, steps))
    return list(even_slices(image.shape[0], max(images, 1))), list(tiles)


def even_slices(length: int, longest: int) -> Iterator[slice]:
    count = -(-length // longest)
    return (slice(length * i // count, length * (i + 1) // count) for i in range(count))
