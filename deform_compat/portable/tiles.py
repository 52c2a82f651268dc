"""Cuts a call into pieces whose samples fit in a bounded buffer."""

import itertools
import math
from collections.abc import Sequence

from torch import Tensor

from deform_compat.core.cutting import even_slices
from deform_compat.core.device import device_of

Block = Sequence[slice]


def cut(image: Tensor, size: Sequence[int], per_pixel: int) -> tuple[list[slice], list[Block]]:
    """Runs of images that share a table, and the tiles of an output of this size."""
    budget = device_of(image).tile_values(image.device)
    pixels = max(budget // per_pixel, 1)
    images = min(pixels // math.prod(size), budget // max(image.shape[1:].numel(), 1))
    steps = [max(pixels // math.prod(size[axis + 1 :]), 1) for axis in range(len(size))]
    tiles = itertools.product(*map(even_slices, size, steps))
    return even_slices(image.shape[0], max(images, 1)), list(tiles)
