"""Divides a gather among threads. kernel/README.h defines the words, and draws the bands."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from deform_compat.core.cutting import ceil_div
from deform_compat.cpu.jobs import GatherJob
from deform_compat.cpu.threads import PARTS_PER_THREAD

_LONGEST_ITEM = 1 << 30  # In multiplications. That is a fraction of a second, so Ctrl-C is seen.
_QUERIES_IN_BUNDLE = 16  # As in kernel/gather.h.


class Tap(NamedTuple):
    """Its place in the window, counted from the centre."""

    y: int
    x: int


class Level(NamedTuple):
    height: int
    width: int
    taps: tuple[Tap, ...]


class Windows(NamedTuple):
    """Where an aggregation's windows lie. These are fields of the job, as in kernel/job.h."""

    out_width: int
    origin_y: int  # The centre of the first window.
    origin_x: int
    stride_y: int
    stride_x: int
    scale: float
    whole_scale: int


class Shape(NamedTuple):
    """The gather of one image."""

    queries: int
    heads: int
    head_channels: int
    levels: tuple[Level, ...]
    windows: Windows | None = None  # Only the aggregation has these.
    skips_nan: bool = False  # Only attention uses this.

    @property
    def multiplications(self) -> int:
        taps = sum(len(level.taps) for level in self.levels)
        return 4 * self.queries * self.heads * self.head_channels * taps


class _TapRecord(NamedTuple):
    """The kernel reads this as a GatherTap."""

    height: int
    width: int
    first_pixel: int
    y: int
    x: int


class Band(NamedTuple):
    """A range of pixels, and the taps of their levels. The kernel reads this as its Band."""

    first_pixel: int
    end_pixel: int
    first_tap: int
    end_tap: int


class _ScatterParts(NamedTuple):
    head_parts: int
    bands: int


@functools.lru_cache(maxsize=256)
def planned_job(shape: Shape, images: int, threads: int) -> GatherJob:
    """A job with all but its tensors. It is shared, so a caller must work on a copy."""
    pixel_starts = _pixel_starts(shape.levels)
    taps = [
        _TapRecord(level.height, level.width, first_pixel, tap.y, tap.x)
        for level, first_pixel in zip(shape.levels, pixel_starts)
        for tap in level.taps
    ]
    least_parts = ceil_div(shape.multiplications, _LONGEST_ITEM)  # Of each image.
    scatter = _scatter_parts(shape, images, threads, least_parts)
    job = GatherJob(
        threads=threads,
        images=images,
        pixels=pixel_starts[-1],
        queries=shape.queries,
        heads=shape.heads,
        head_channels=shape.head_channels,
        taps=len(taps),
        skips_nan=shape.skips_nan,
        query_parts=_query_parts(shape, images, threads, least_parts),
        head_parts=scatter.head_parts,
        bands=scatter.bands,
        windowed=shape.windows is not None,
        **({} if shape.windows is None else shape.windows._asdict()),
    )
    # These tensors are remembered, and will serve calls outside inference mode too.
    with torch.inference_mode(False):
        job.point_at(
            tap_records=torch.tensor(taps, device="cpu"),
            band_records=torch.tensor(bands_of(shape.levels, scatter.bands), device="cpu"),
        )
    return job


def _query_parts(shape: Shape, images: int, threads: int, least_parts: int) -> int:
    parts = least_parts
    if threads > 1:
        parts = max(parts, ceil_div(PARTS_PER_THREAD * threads, images))
    return min(parts, ceil_div(shape.queries, _QUERIES_IN_BUNDLE))


def _scatter_parts(shape: Shape, images: int, threads: int, least_parts: int) -> _ScatterParts:
    """Head parts are cheaper than bands, since each band locates the samples near it again."""

    def estimated_time(parts: _ScatterParts) -> float:
        items_per_thread = ceil_div(images * parts.head_parts * parts.bands, threads)
        item_size = ceil_div(shape.heads, parts.head_parts) / parts.bands
        band_overhead = 1 + 0.1 * math.log2(parts.bands)
        head_overhead = 1 + 0.01 * math.log2(parts.head_parts)
        return items_per_thread * item_size * band_overhead * head_overhead

    # An image may have as few items as allowed, or one for each of its share of the threads, or
    # one for each of all threads.
    item_counts = (least_parts, max(threads // images, least_parts), max(threads, least_parts))
    most_head_parts = min(shape.heads, max(2 * threads, least_parts))
    choices = [
        _ScatterParts(head_parts, bands=max(ceil_div(items, head_parts), 1))
        for head_parts in range(1, most_head_parts + 1)
        for items in item_counts
    ]
    return min(choices, key=estimated_time)


def _pixel_starts(levels: Sequence[Level]) -> list[int]:
    """The first pixel of each level, and then the number of all pixels."""
    return [0, *itertools.accumulate(level.height * level.width for level in levels)]


def bands_of(levels: Sequence[Level], count: int) -> list[Band]:
    """Divides the pixels so that each band gets about as many samples.

    A level gets samples in proportion to its taps, whatever its size. So this divides the taps
    evenly, and puts each boundary as far through its level's pixels as it is through its taps.
    """
    pixel_starts = _pixel_starts(levels)
    tap_starts = [0, *itertools.accumulate(len(level.taps) for level in levels)]

    def first_pixel_of(band: int) -> int:
        # Taps are counted here in fractions of 1 / count, which keeps the arithmetic exact.
        fractions_before = tap_starts[-1] * band
        index = bisect.bisect_right(tap_starts, fractions_before // count) - 1
        level = levels[index]
        into_level = fractions_before - tap_starts[index] * count
        level_pixels = level.height * level.width
        return pixel_starts[index] + level_pixels * into_level // (len(level.taps) * count)

    def band_between(first_pixel: int, end_pixel: int) -> Band:
        if first_pixel >= end_pixel:
            return Band(first_pixel, end_pixel, first_tap=0, end_tap=0)
        first_level = bisect.bisect_right(pixel_starts, first_pixel) - 1
        end_level = bisect.bisect_left(pixel_starts, end_pixel)
        return Band(first_pixel, end_pixel, tap_starts[first_level], tap_starts[end_level])

    inner_boundaries = [first_pixel_of(band) for band in range(1, count)]
    boundaries = [0, *inner_boundaries, pixel_starts[-1]]
    return [band_between(boundaries[band], boundaries[band + 1]) for band in range(count)]
