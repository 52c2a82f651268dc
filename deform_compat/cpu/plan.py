"""How a convolution is cut up to fit the cache and to keep every thread busy."""

import enum
import functools
import math
from typing import NamedTuple

from deform_compat.core.cutting import ceil_div

# Tuned for 32 KiB of first-level and at least 512 KiB of second-level cache.
_CHUNK_VALUES = 288  # channels times taps
_TILE_BYTES = 384  # one row of a tile's columns
_RUN_BYTES = 4 << 20  # the tables of the images that are taken together
_SMALL_MAPS_TOGETHER = 32
_TINY_CALL = 128  # output pixels
_PARTS_PER_THREAD = 8  # so that a slow core holds nobody up
_ROUNDS = 16  # in a backward on many threads, so that a part that must pause loses little
_WORTH_PAIRING = 32  # outputs; rounding the columns takes as many instructions as 16 would save
_LONGEST_ITEM = 1 << 27  # cycles: a fraction of a second, so that Ctrl-C is seen


class Problem(NamedTuple):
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
    copies: int = 1  # as in kernel/job.h

    @property
    def cycles_per_pixel(self) -> float:
        """Roughly, for the forward."""
        return self.taps * self.channels * (self.outputs // self.groups / 16 + 1)


class Method(enum.IntEnum):
    COLUMNS = 0
    DEPTHWISE = 1
    BFLOAT16_PAIRS = 2
    PAIRS_ON_AMX = 3


class Plan(NamedTuple):
    """kernel/job.h describes these fields."""

    images: int  # in one run
    chunk: int
    tile: int
    pixel_parts: int = 1
    output_parts: int = 1
    tail: int = 0
    method: Method = Method.COLUMNS
    group_parts: int = 1
    cuts: int = 1
    tiles_at_once: int = 1


def _lanes(layer: Problem, chunk: int) -> int:
    """A chunk's channels, with the zeros that fill its blocks."""
    span = min(chunk, layer.channels // layer.offset_groups)
    block = min(layer.vector_bytes, 32) // layer.item_bytes
    return chunk // span * ceil_div(span, block) * block


def _best_chunk(layer: Problem, backward: bool, mix_groups: bool) -> int:
    offset_channels = layer.channels // layer.offset_groups
    group_channels = layer.channels // layer.groups

    def allowed(chunk: int) -> bool:
        return (offset_channels % chunk == 0 or chunk % offset_channels == 0) and (
            group_channels % chunk == 0 or (mix_groups and chunk % group_channels == 0)
        )

    def cost(chunk: int) -> float:
        """Rough cycles for each sampled value."""
        filled = _lanes(layer, chunk) / chunk
        product = layer.outputs // layer.groups / 16
        if backward:
            product *= filled * max(chunk // group_channels, 1)
        misfit = 1 + 0.03 * abs(math.log2(chunk * layer.taps / _CHUNK_VALUES))
        span_bytes = min(chunk, offset_channels) * layer.item_bytes
        # Blocks of 64 bytes need half the loads, and none of them crosses a cache line.
        sampling = 0.4 if math.gcd(span_bytes, layer.vector_bytes) == 64 else filled
        return (sampling + product) * misfit

    small = [n for n in range(1, math.isqrt(layer.channels) + 1) if layer.channels % n == 0]
    divisors = [*small, *(layer.channels // n for n in reversed(small))]
    return min(filter(allowed, divisors), key=cost)


def _sized(layer: Problem, chunk: int, method: Method) -> Plan:
    chunks, lanes = layer.channels // chunk, _lanes(layer, chunk)
    table_size = chunks * lanes * layer.cells
    tile = _TILE_BYTES // layer.item_bytes
    # Small maps are taken together, until there is a tile for each part.
    busy = ceil_div(layer.threads * _PARTS_PER_THREAD * tile, layer.pixels)
    images = max(_RUN_BYTES // (table_size * layer.item_bytes), min(busy, _SMALL_MAPS_TOGETHER), 1)
    images = min(images, (2**31 - 1) // layer.cells)
    images = ceil_div(layer.batch, ceil_div(layer.batch, images))
    if method >= Method.BFLOAT16_PAIRS and images * layer.pixels >= 2 * tile * layer.threads:
        tile *= 2  # these products wait on each pass over the weight
    return Plan(images, chunk, tile, method=method)


@functools.lru_cache(maxsize=1024)
def forward_plan(layer: Problem, preferred: Method = Method.COLUMNS) -> Plan:
    chunk = _best_chunk(layer, backward=False, mix_groups=True)
    method = Method.COLUMNS
    spans = layer.channels // layer.groups, layer.channels // layer.offset_groups
    if layer.groups == layer.channels == layer.outputs:
        method, chunk = Method.DEPTHWISE, layer.channels
    elif math.gcd(chunk, *spans) % 2 == 0:  # the channels can be paired
        method = preferred
    plan = _sized(layer, chunk, method)
    tiles, threads = ceil_div(plan.images * layer.pixels, plan.tile), layer.threads
    # In a tiny call, such as on a 7x7 map, a nearly empty last vector is much of the work.
    pixels, wide = layer.batch * layer.pixels, layer.vector_bytes // layer.item_bytes
    if pixels <= _TINY_CALL and plan.images == layer.batch and pixels % wide <= wide // 4:
        plan = plan._replace(tail=pixels % wide)
    if tiles >= threads:
        rounds = max(min(tiles // (4 * threads), _PARTS_PER_THREAD), 1)
        cycles = plan.images * layer.pixels * layer.cycles_per_pixel
        least = min(int(cycles // _LONGEST_ITEM), tiles)
        return plan._replace(pixel_parts=threads * max(rounds, ceil_div(least, threads)))
    if method == Method.DEPTHWISE:
        return plan._replace(pixel_parts=min(threads, ceil_div(plan.images * layer.pixels, wide)))
    # Threads that share pixels each sample them, but read only their own part of the weight.
    output_parts = max(min(threads // tiles, layer.outputs // 8), 1)
    return plan._replace(pixel_parts=tiles, output_parts=output_parts)


@functools.lru_cache(maxsize=1024)
def backward_plan(layer: Problem, mix_groups: bool, preferred: Method = Method.COLUMNS) -> Plan:
    """Of the splits that are about the quickest, the one with the fewest copies."""
    chunk = _best_chunk(layer, backward=True, mix_groups=mix_groups)
    chunks = layer.channels // chunk
    outputs = layer.outputs // min(layer.groups, chunks)  # that read one chunk
    pairs = preferred == Method.BFLOAT16_PAIRS and outputs % 2 == 0 and outputs >= _WORTH_PAIRING
    plan = _sized(layer, chunk, preferred if pairs else Method.COLUMNS)
    pixels = plan.images * layer.pixels
    groups, tiles = min(layer.offset_groups, chunks), ceil_div(pixels, plan.tile)
    weights = layer.outputs * layer.taps * max(layer.channels // layer.groups, plan.chunk)
    offsets = 3 * layer.offset_groups * layer.taps * pixels
    # Nearly all of a volume's samples cross a border. Cuts avoid that, but each copies the offsets.
    is_small_volume = layer.copies > 1 and layer.threads * offsets <= 1 << 23
    border = pixels if is_small_volume else 4 * math.sqrt(layer.pixels)

    def split(channel_parts: int) -> tuple[float, int, Plan]:
        group_parts = min(channel_parts, groups)
        cuts = min(channel_parts // group_parts, chunks // groups)
        pixel_parts = min(layer.threads // (group_parts * cuts), tiles)
        share = ceil_div(ceil_div(groups, group_parts) * (chunks // groups), cuts) / chunks
        per_pixel = share * (2 * layer.cycles_per_pixel + layer.taps * layer.channels)
        copied = (pixel_parts - 1) * weights + (cuts > 1) * cuts * offsets
        near_borders = min((pixel_parts - 1) * border, pixels)
        deferred = near_borders * layer.taps * layer.channels
        cycles = per_pixel * pixels / pixel_parts + (2 * copied + deferred) / layer.threads
        at_once = max(int(_LONGEST_ITEM / (per_pixel * plan.tile)), 1)
        if pixel_parts > 1:
            at_once = min(at_once, ceil_div(tiles, pixel_parts * min(2 * pixel_parts, _ROUNDS)))
        parts = {"pixel_parts": pixel_parts, "group_parts": group_parts, "cuts": cuts}
        return cycles, copied, plan._replace(**parts, tiles_at_once=at_once)  # type: ignore[arg-type]

    splits = [split(count) for count in range(1, layer.threads + 1)]
    quickest = min(cycles for cycles, _, _ in splits)
    _, best = min((copied, plan) for cycles, copied, plan in splits if cycles <= 1.03 * quickest)
    return best
