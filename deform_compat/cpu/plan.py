"""How a convolution is cut up to fit the cache and to keep every thread busy."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

# Tuned for 32 KiB of first-level and at least 512 KiB of second-level cache.
_CHUNK_VALUES = 288  # channels times taps
_TILE_BYTES = 384  # one row of a tile's columns
_RUN_BYTES = 4 << 20  # the tables of the images that are taken together
_SMALL_MAPS_TOGETHER = 32
_TINY_CALL = 128  # output pixels
_PARTS_PER_THREAD = 8  # so that a slow core holds nobody up


class Layer(NamedTuple):
    batch: int
    channels: int
    outputs: int
    groups: int
    offset_groups: int
    taps: int
    cells: int  # of one image's table
    pixels: int  # of one image's output
    item_bytes: int
    vector_bytes: int
    threads: int

    @property
    def block(self) -> int:
        return min(self.vector_bytes, 32) // self.item_bytes


class Plan(NamedTuple):
    """kernel/job.h describes the parts, and kernel/conv_layout.h the buffers."""

    images: int  # in one run
    chunk: int
    tile: int
    table_size: int  # for one image
    packed_size: int
    pixel_parts: int
    output_parts: int = 1
    tail: int = 0
    group_parts: int = 1
    cuts: int = 1


def _divide_up(value: int, step: int) -> int:
    return -(-value // step)


def _lanes(layer: Layer, chunk: int) -> int:
    """A chunk's channels, with the zeros that fill its blocks."""
    span = min(chunk, layer.channels // layer.offset_groups)
    return chunk // span * _divide_up(span, layer.block) * layer.block


def _best_chunk(layer: Layer, backward: bool, mix_groups: bool) -> int:
    offset_channels = layer.channels // layer.offset_groups
    group_channels = layer.channels // layer.groups

    def allowed(chunk: int) -> bool:
        return (
            layer.channels % chunk == 0
            and (offset_channels % chunk == 0 or chunk % offset_channels == 0)
            and (group_channels % chunk == 0 or (mix_groups and chunk % group_channels == 0))
        )

    def cost(chunk: int) -> float:
        """Rough cycles for each sampled value."""
        filled = _lanes(layer, chunk) / chunk
        product = layer.outputs // layer.groups / 16
        if backward:
            product *= filled * max(chunk // group_channels, 1)
        misfit = 1 + 0.03 * abs(math.log2(chunk * layer.taps / _CHUNK_VALUES))
        return (filled + product) * misfit

    return min(filter(allowed, range(1, layer.channels + 1)), key=cost)


def _sized(layer: Layer, chunk: int) -> Plan:
    chunks, lanes = layer.channels // chunk, _lanes(layer, chunk)
    table_size = chunks * lanes * layer.cells
    tile = _TILE_BYTES // layer.item_bytes
    # Small maps are taken together, until there is a tile for each part.
    busy = _divide_up(layer.threads * _PARTS_PER_THREAD * tile, layer.pixels)
    images = max(_RUN_BYTES // (table_size * layer.item_bytes), min(busy, _SMALL_MAPS_TOGETHER), 1)
    images = min(images, (2**31 - 1) // layer.cells)
    images = _divide_up(layer.batch, _divide_up(layer.batch, images))
    wide = layer.vector_bytes // layer.item_bytes
    chunk_outputs = layer.outputs // layer.groups * max(chunk * layer.groups // layer.channels, 1)
    packed_size = chunks * chunk_outputs * _divide_up(lanes * layer.taps, wide) * wide
    return Plan(images, chunk, tile, table_size, packed_size, pixel_parts=1)


@functools.lru_cache(maxsize=1024)
def forward_plan(layer: Layer) -> Plan:
    plan = _sized(layer, _best_chunk(layer, backward=False, mix_groups=True))
    tiles, threads = _divide_up(plan.images * layer.pixels, plan.tile), layer.threads
    # In a tiny call, such as on a 7x7 map, a nearly empty last vector is much of the work.
    pixels, wide = layer.batch * layer.pixels, layer.vector_bytes // layer.item_bytes
    if pixels <= _TINY_CALL and plan.images == layer.batch and pixels % wide <= wide // 4:
        plan = plan._replace(tail=pixels % wide)
    if tiles >= threads:
        rounds = max(min(tiles // (4 * threads), _PARTS_PER_THREAD), 1)
        return plan._replace(pixel_parts=threads * rounds)
    # Threads that share pixels each sample them, but read only their own part of the weight.
    return plan._replace(
        pixel_parts=tiles, output_parts=max(min(threads // tiles, layer.outputs // 8), 1)
    )


@functools.lru_cache(maxsize=1024)
def backward_plan(layer: Layer, mix_groups: bool) -> Plan:
    """Splits the channels as far as it can: threads then share no input or weight gradient."""
    plan = _sized(layer, _best_chunk(layer, backward=True, mix_groups=mix_groups))
    chunks = layer.channels // plan.chunk
    groups = min(layer.offset_groups, chunks)
    tiles = _divide_up(plan.images * layer.pixels, plan.tile)

    def split(channel_parts: int) -> tuple[float, Plan]:
        group_parts = min(channel_parts, groups)
        cuts = min(channel_parts // group_parts, chunks // groups)
        pixel_parts = min(layer.threads // (group_parts * cuts), tiles)
        longest = _divide_up(_divide_up(groups, group_parts) * (chunks // groups), cuts)
        time = longest / pixel_parts * (1 + 0.02 * pixel_parts)  # each part's copy must be summed
        return time, plan._replace(pixel_parts=pixel_parts, group_parts=group_parts, cuts=cuts)

    return min(split(count) for count in range(1, layer.threads + 1))[1]
