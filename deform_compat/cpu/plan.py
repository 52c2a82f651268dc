"""Divides a convolution so that it fits the cache and keeps every thread busy.

kernel/README.h defines the words. The costs here are rough estimates, which only rank the choices.
Every plan computes the same convolution.
"""

import enum
import functools
import math
from typing import NamedTuple

from deform_compat.core.cutting import ceil_div
from deform_compat.cpu.threads import PARTS_PER_THREAD

# These are tuned for 32 KiB of first-level and at least 512 KiB of second-level cache.
_BEST_CHUNK_VALUES = 288  # A chunk's channels times the taps.
_TILE_BYTES = 384  # One value for each pixel of a tile.
_RUN_BYTES = 4 << 20  # The table of a run, unless one image needs more.
_MOST_IMAGES_FOR_THREADS = 32  # A run may outgrow _RUN_BYTES up to here, to keep threads busy.

_LONGEST_ITEM = 1 << 27  # In cycles. That is a fraction of a second, so that Ctrl-C is seen.
_TINY_CALL_PIXELS = 128
_LEAST_OUTPUTS_IN_PART = 8
_MULTIPLICATIONS_PER_CYCLE = 16

# Rounding the backward's columns to bfloat16 takes as many instructions as 16 outputs would save.
_LEAST_OUTPUTS_FOR_PAIRS = 32
# With several pixel parts, the backward aims at two rounds for each part, up to so many in all.
# Rounds are then short, so an item that must wait for the others loses little.
_ROUNDS = 16
_ABOUT_AS_QUICK = 1.03
# A volume's cuts may have so many values of grad_offset and grad_mask in all.
_MOST_VALUES_IN_CUTS = 1 << 23


class Problem(NamedTuple):
    """All that a plan depends on."""

    batch: int
    channels: int
    outputs: int
    groups: int
    offset_groups: int
    taps: int
    cells: int  # In the table, for one image.
    pixels: int  # In the output, for one image.
    value_bytes: int  # Of the arithmetic's type.
    vector_bytes: int  # Of a wide vector.
    threads: int
    rank: int = 2  # It is 3 for a volume.

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.outputs // self.groups

    @property
    def offset_group_channels(self) -> int:
        return self.channels // self.offset_groups

    @property
    def wide_lanes(self) -> int:
        return self.vector_bytes // self.value_bytes

    @property
    def cycles_per_pixel(self) -> float:
        """In the forward, each value takes a cycle to sample, and then its multiplications."""
        return self.taps * self.channels * (self.group_outputs / _MULTIPLICATIONS_PER_CYCLE + 1)


class Method(enum.IntEnum):
    """How the convolution multiplies. kernel/job.h describes each."""

    COLUMNS = 0
    DEPTHWISE = 1
    BFLOAT16_PAIRS = 2
    PAIRS_ON_AMX = 3


class Plan(NamedTuple):
    run_images: int  # The last run may have fewer.
    chunk_channels: int
    tile_pixels: int
    method: Method
    pixel_parts: int = 1
    # Only the forward uses these.
    output_parts: int = 1
    tail_pixels: int = 0
    # Only the backward uses these.
    group_parts: int = 1
    cuts: int = 1
    most_round_tiles: int = 1  # For one item in one round.


# The forward.


@functools.lru_cache(maxsize=1024)
def forward_plan(problem: Problem, preferred: Method = Method.COLUMNS) -> Plan:
    if problem.groups == problem.channels == problem.outputs:
        plan = _single_item_plan(problem, problem.channels, Method.DEPTHWISE)
    else:
        chunk_channels = _best_chunk(problem, backward=False, may_mix_groups=True)
        # The two channels of a pair must share their chunk, their group and their offset group.
        shared = math.gcd(chunk_channels, problem.group_channels, problem.offset_group_channels)
        method = preferred if shared % 2 == 0 else Method.COLUMNS
        plan = _single_item_plan(problem, chunk_channels, method)
    return _share_forward(problem, plan._replace(tail_pixels=_tail_pixels(problem, plan)))


def _tail_pixels(problem: Problem, plan: Plan) -> int:
    """In a tiny call, such as on a 7x7 image, a nearly empty last vector is much of the work."""
    pixels = problem.batch * problem.pixels
    if pixels > _TINY_CALL_PIXELS or plan.run_images != problem.batch:
        return 0
    in_last_vector = pixels % problem.wide_lanes
    return in_last_vector if in_last_vector <= problem.wide_lanes // 4 else 0


def _share_forward(problem: Problem, plan: Plan) -> Plan:
    threads = problem.threads
    pixels = plan.run_images * problem.pixels
    tiles = ceil_div(pixels, plan.tile_pixels)
    if tiles >= threads:
        # A thread gets several parts if each then has four tiles, or if one would take too long.
        for_balance = max(min(tiles // (4 * threads), PARTS_PER_THREAD), 1)
        least_parts = min(int(pixels * problem.cycles_per_pixel // _LONGEST_ITEM), tiles)
        parts_per_thread = max(for_balance, ceil_div(least_parts, threads))
        return plan._replace(pixel_parts=threads * parts_per_thread)
    if plan.method == Method.DEPTHWISE:
        return plan._replace(pixel_parts=min(threads, ceil_div(pixels, problem.wide_lanes)))
    # Threads that share a tile each sample it, but read only their own part of the weight.
    output_parts = max(min(threads // tiles, problem.outputs // _LEAST_OUTPUTS_IN_PART), 1)
    return plan._replace(pixel_parts=tiles, output_parts=output_parts)


# The backward.


class _Sharing(NamedTuple):
    """One way to divide the backward into items, with what it costs."""

    pixel_parts: int
    group_parts: int
    cuts: int
    most_round_tiles: int
    cycles: float
    extra_values: int  # In the gradients that pixel parts and cuts each have to themselves.


@functools.lru_cache(maxsize=1024)
def backward_plan(
    problem: Problem, may_mix_groups: bool, preferred: Method = Method.COLUMNS
) -> Plan:
    """``may_mix_groups`` says whether a chunk may hold several groups."""
    chunk_channels = _best_chunk(problem, backward=True, may_mix_groups=may_mix_groups)
    method = _backward_method(problem, chunk_channels, preferred)
    plan = _single_item_plan(problem, chunk_channels, method)

    # Of the ways to share it that are about the quickest, this takes the one with the least memory.
    choices = [_share_backward(problem, plan, count) for count in range(1, problem.threads + 1)]
    quickest = min(choice.cycles for choice in choices)
    best = min(
        (choice for choice in choices if choice.cycles <= _ABOUT_AS_QUICK * quickest),
        key=lambda choice: (
            choice.extra_values,
            choice.pixel_parts,
            choice.group_parts,
            choice.cuts,
        ),
    )
    return plan._replace(
        pixel_parts=best.pixel_parts,
        group_parts=best.group_parts,
        cuts=best.cuts,
        most_round_tiles=best.most_round_tiles,
    )


def _backward_method(problem: Problem, chunk_channels: int, preferred: Method) -> Method:
    """The backward pairs outputs, and has no form for AMX."""
    chunks = problem.channels // chunk_channels
    chunk_outputs = problem.outputs // min(problem.groups, chunks)
    can_pair = chunk_outputs % 2 == 0 and chunk_outputs >= _LEAST_OUTPUTS_FOR_PAIRS
    return preferred if preferred == Method.BFLOAT16_PAIRS and can_pair else Method.COLUMNS


def _share_backward(problem: Problem, plan: Plan, channel_threads: int) -> _Sharing:
    """Divides the channels in up to ``channel_threads`` ways, and then the pixels.

    There is at most one item for each thread.
    """
    pixels = plan.run_images * problem.pixels
    tiles = ceil_div(pixels, plan.tile_pixels)
    chunks = problem.channels // plan.chunk_channels
    # Group parts consist of units: offset groups, or chunks if those are the larger.
    units = min(problem.offset_groups, chunks)
    unit_chunks = chunks // units

    # Group parts need no extra memory, so there are cuts only once each unit has a group part to
    # itself. The kernel relies on this: a cut that missed an offset group would leave that share
    # of its grad_offset and grad_mask uninitialised.
    group_parts = min(channel_threads, units)
    cuts = min(channel_threads // group_parts, unit_chunks)
    if problem.rank == 3:
        # Each cut holds a copy of the offsets' gradient, which is a volume's largest tensor.
        cuts = min(cuts, max(_MOST_VALUES_IN_CUTS // _offset_and_mask_values(problem, plan), 1))
    pixel_parts = min(problem.threads // (group_parts * cuts), tiles)

    # The largest item sets the time. For each pixel, it does about two forwards and a scatter.
    item_chunks = ceil_div(ceil_div(units, group_parts) * unit_chunks, cuts)
    pixel_values = problem.taps * problem.channels
    cycles_per_pixel = item_chunks / chunks * (2 * problem.cycles_per_pixel + pixel_values)

    # Each extra value is written and read once, and each deferred value is handled once more.
    extra_values = _extra_values(problem, plan, pixel_parts, cuts)
    deferring_pixels = _deferring_pixels(problem, plan, pixel_parts)
    overhead = 2 * extra_values + deferring_pixels * problem.taps * problem.channels
    cycles = cycles_per_pixel * pixels / pixel_parts + overhead / problem.threads

    round_tiles = max(int(_LONGEST_ITEM / (cycles_per_pixel * plan.tile_pixels)), 1)
    if pixel_parts > 1:
        least_rounds = min(2 * pixel_parts, _ROUNDS)
        round_tiles = min(round_tiles, ceil_div(tiles, pixel_parts * least_rounds))
    return _Sharing(pixel_parts, group_parts, cuts, round_tiles, cycles, extra_values)


def _offset_and_mask_values(problem: Problem, plan: Plan) -> int:
    """For one run. Each sample has an offset along each axis, and a mask."""
    samples = problem.offset_groups * problem.taps * plan.run_images * problem.pixels
    return (problem.rank + 1) * samples


def _extra_values(problem: Problem, plan: Plan, pixel_parts: int, cuts: int) -> int:
    """Each pixel part has its own weight's gradient, and each cut its own offset's and mask's."""
    packed_channels = max(problem.group_channels, plan.chunk_channels)
    values = (pixel_parts - 1) * problem.outputs * problem.taps * packed_channels
    if cuts > 1:
        values += cuts * _offset_and_mask_values(problem, plan)
    return values


def _deferring_pixels(problem: Problem, plan: Plan, pixel_parts: int) -> float:
    """How many output pixels are so near to another owner's cells that they defer their samples."""
    pixels = plan.run_images * problem.pixels
    # Four rows of a square image, or of a cube.
    at_each_boundary: float = 4 * problem.pixels ** ((problem.rank - 1) / problem.rank)
    return min((pixel_parts - 1) * at_each_boundary, pixels)


# Chunks, tiles and runs, for both directions.


def _best_chunk(problem: Problem, backward: bool, may_mix_groups: bool) -> int:
    """The number of channels in a chunk."""

    def is_allowed(channels: int) -> bool:
        if not _one_divides_other(channels, problem.offset_group_channels):
            return False
        if may_mix_groups:
            return _one_divides_other(channels, problem.group_channels)
        return problem.group_channels % channels == 0

    allowed = filter(is_allowed, _divisors(problem.channels))
    return min(allowed, key=lambda channels: _cycles_per_value(problem, channels, backward))


def _one_divides_other(first: int, second: int) -> bool:
    return first % second == 0 or second % first == 0


def _divisors(number: int) -> list[int]:
    """In rising order."""
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return small + [number // divisor for divisor in reversed(small)]


def _cycles_per_value(problem: Problem, chunk_channels: int, backward: bool) -> float:
    """To sample one value and multiply it, with chunks of this size."""
    lanes_per_channel = _chunk_lanes(problem, chunk_channels) / chunk_channels

    # Blocks of 64 bytes need half the loads, and none of them crosses a cache line.
    span_bytes = min(chunk_channels, problem.offset_group_channels) * problem.value_bytes
    has_64_byte_blocks = problem.vector_bytes == 64 and span_bytes % 64 == 0
    sampling = 0.4 if has_64_byte_blocks else lanes_per_channel

    product = problem.group_outputs / _MULTIPLICATIONS_PER_CYCLE
    if backward:
        # The backward multiplies the empty lanes too, and the zeros between a chunk's groups.
        chunk_groups = max(chunk_channels // problem.group_channels, 1)
        product *= lanes_per_channel * chunk_groups

    # Each doubling or halving away from the size that suits the cache costs 3% more.
    misfit = 1 + 0.03 * abs(math.log2(chunk_channels * problem.taps / _BEST_CHUNK_VALUES))
    return (sampling + product) * misfit


def _chunk_lanes(problem: Problem, chunk_channels: int) -> int:
    """A chunk's channels, with the zeros that fill up its blocks."""
    span_channels = min(chunk_channels, problem.offset_group_channels)
    narrow_lanes = min(problem.vector_bytes, 32) // problem.value_bytes
    spans = chunk_channels // span_channels
    return spans * ceil_div(span_channels, narrow_lanes) * narrow_lanes


def _single_item_plan(problem: Problem, chunk_channels: int, method: Method) -> Plan:
    """Chooses the runs and the tiles, and leaves the sharing among threads to the caller."""
    tile_pixels = _TILE_BYTES // problem.value_bytes
    run_images = _run_images(problem, chunk_channels, tile_pixels)
    # A product of pairs waits on each pass over the weight, and longer tiles need fewer passes.
    in_pairs = method in (Method.BFLOAT16_PAIRS, Method.PAIRS_ON_AMX)
    if in_pairs and run_images * problem.pixels >= 2 * tile_pixels * problem.threads:
        tile_pixels *= 2
    return Plan(run_images, chunk_channels, tile_pixels, method)


def _run_images(problem: Problem, chunk_channels: int, tile_pixels: int) -> int:
    lanes = problem.channels // chunk_channels * _chunk_lanes(problem, chunk_channels)
    within_budget = _RUN_BYTES // (lanes * problem.cells * problem.value_bytes)
    # Small images are taken together, until there is a tile for each part.
    for_threads = ceil_div(problem.threads * PARTS_PER_THREAD * tile_pixels, problem.pixels)
    most = max(within_budget, min(for_threads, _MOST_IMAGES_FOR_THREADS), 1)
    most = min(most, (2**31 - 1) // problem.cells)  # The kernel numbers its cells in 32 bits.
    runs = ceil_div(problem.batch, most)
    return ceil_div(problem.batch, runs)
