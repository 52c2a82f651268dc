# mypy: allow-untyped-decorators
"""Finds the pixels and channels that a program works on."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from deform_compat.cuda.arguments import CallSizes


class Rows(NamedTuple):
    """What each row of a tile stands for. The last two fields are [rows, lanes]."""

    pixel: tl.tensor  # of the output, over the whole batch
    batch_index: tl.tensor
    front: tl.tensor  # of the window, in a volume
    top: tl.tensor
    left: tl.tensor
    offset_group: tl.tensor
    copy_start: tl.tensor  # in deterministic mode, where its own copy of the mask's gradient begins
    active: tl.tensor  # false where the tile overhangs the pixels or the channels
    channel: tl.tensor
    present: tl.tensor  # false for the lanes that are padding


@triton.jit
def unpack(packed: tl.tensor) -> tl.tensor:
    """Undoes ``arguments.pack``."""
    return (packed >> 1) - 1


@triton.jit
def unpack_sizes(packed_sizes: tl.tuple) -> CallSizes:
    return CallSizes(*[unpack(size) for size in packed_sizes])


@triton.jit
def lane_channel(
    bundle: tl.tensor, run: tl.tensor, lane: tl.tensor, tiling: tl.constexpr
) -> tl.tuple:
    """Gives the channel in a lane of one of the bundle's runs, and whether that channel exists."""
    in_segment = run % tiling.segment_runs * tiling.run_channels + lane
    segment = run // tiling.segment_runs
    in_bundle = segment * tiling.segment_channels + in_segment
    channel = bundle * tiling.bundle_channels + in_bundle
    present = (in_segment < tiling.segment_channels) & (in_bundle < tiling.bundle_channels)
    present &= channel < tiling.channels
    # Where no lane is padding, this constant lets the compiler drop the tests above.
    return channel, present | tiling.channels_fit


@triton.jit
def tile_rows(
    tile: tl.tensor, bundle: tl.tensor, block: tl.tensor, sizes: CallSizes, tiling: tl.constexpr
) -> Rows:
    """Gives the rows for one tile of pixels and one of the bundle's blocks."""
    row = tl.arange(0, tiling.tile_pixels * tiling.block_runs)
    pixel = tile * tiling.tile_pixels + row // tiling.block_runs
    line = pixel // sizes.out_width  # of the output, over the whole batch
    plane = line // sizes.out_height  # likewise; an image has one, and a volume one for each slice
    batch_index = plane // sizes.out_depth if tiling.rank == 3 else plane
    front = (plane - batch_index * sizes.out_depth) * sizes.stride_z - sizes.padding_z
    out_y = line - plane * sizes.out_height
    top = out_y * sizes.stride_y - sizes.padding_y
    out_x = pixel - line * sizes.out_width
    left = out_x * sizes.stride_x - sizes.padding_x

    offset_group_channels: tl.constexpr = tiling.channels // tiling.offset_groups
    run = block * tiling.block_runs + row % tiling.block_runs
    first_channel, run_exists = lane_channel(bundle, run, 0, tiling)
    offset_group = first_channel // offset_group_channels
    lane = tl.arange(0, tiling.run_channels)
    channel, present = lane_channel(bundle, run[:, None], lane[None, :], tiling)
    active = run_exists & (pixel < sizes.pixels)

    # In deterministic mode, each run of an offset group writes to a copy of its own.
    segment = first_channel % offset_group_channels // tiling.segment_channels
    run_in_group = segment * tiling.segment_runs + run % tiling.segment_runs
    copy = run_in_group % tiling.copies
    copy_start = copy.to(tl.int64) * sizes.pixels * (tiling.offset_groups * tiling.taps)
    return Rows(
        pixel, batch_index, front, top, left, offset_group, copy_start, active, channel, present
    )


@triton.jit
def program_rows(sizes: CallSizes, tiling: tl.constexpr) -> tl.tuple:
    """Gives this program's rows, their indices in a channels-last output, and which of those exist.

    The aggregation and attention use it. All their channels are in one bundle.
    """
    program = tl.program_id(0)
    tile = program // tiling.blocks
    block = program % tiling.blocks
    rows = tile_rows(tile, 0, block, sizes, tiling)
    index = rows.pixel.to(tl.int64)[:, None] * tiling.channels + rows.channel
    exists = rows.active[:, None] & rows.present
    return rows, index, exists


@triton.jit
def mask_index_of(rows: Rows, tap_number: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """Gives each row's index in a mask that is stored as [pixels, offset groups, taps]."""
    group = rows.pixel.to(tl.int64) * tiling.offset_groups + rows.offset_group
    return group * tiling.taps + tap_number
