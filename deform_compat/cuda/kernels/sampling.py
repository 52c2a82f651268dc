# mypy: allow-untyped-decorators
"""Bilinear sampling of a channels-last image, shared by all operators.

A tile of samples is [rows, run_channels], with a row for each run of each pixel.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from deform_compat.operators.gather import FAR

_FAR = tl.constexpr(FAR)


class Sizes(NamedTuple):
    """All that may change without a new compilation."""

    pixels: tl.tensor  # of the output, over the whole batch
    image_pixels: tl.tensor  # from one image of the batch to the next
    height: tl.tensor
    width: tl.tensor
    start: tl.tensor  # the pixel of an image at which its map begins
    out_height: tl.tensor
    out_width: tl.tensor
    stride_y: tl.tensor
    stride_x: tl.tensor
    padding_y: tl.tensor
    padding_x: tl.tensor
    dilation_y: tl.tensor
    dilation_x: tl.tensor
    tap_parts: tl.tensor  # programs that share a tile's taps, so that a small call fills the GPU
    block_parts: tl.tensor  # and its blocks


class Level(NamedTuple):
    """One of attention's maps. It has all that the sampling functions read of ``Sizes``."""

    image_pixels: tl.tensor
    height: tl.tensor
    width: tl.tensor
    start: tl.tensor


class Rows(NamedTuple):
    """What each row of a tile stands for."""

    pixel: tl.tensor  # of the output, over the whole batch
    batch_index: tl.tensor
    top: tl.tensor  # of the window, in the image
    left: tl.tensor
    offset_group: tl.tensor
    copy: tl.tensor  # where its share of a repeatable mask gradient begins
    active: tl.tensor  # false where the tile overhangs the pixels or the channels
    channel: tl.tensor  # [rows, run_channels]
    present: tl.tensor  # the same, and false for the padding of a run


class Tap(NamedTuple):
    """Where each row samples for one tap, and where the offset and mask for that are stored."""

    top: tl.tensor  # in whole pixels, so that a large image loses no precision
    left: tl.tensor
    y: tl.tensor  # from there
    x: tl.tensor
    mask: tl.tensor
    y_index: tl.tensor
    x_index: tl.tensor
    mask_index: tl.tensor


class Cell(NamedTuple):
    """The four pixels around a position. Corners count along the top and then along the bottom."""

    near: tl.tensor  # whether any of them counts
    on_edge: tl.tensor  # whether a coordinate is exactly -1
    index: tl.tensor  # of the top left pixel's channels, [rows, run_channels]
    steps: tl.tuple  # from there to each corner
    inside: tl.tuple  # whether each corner is in the image, [rows, run_channels]
    weights_y: tl.tuple  # of the top and the bottom
    weights_x: tl.tuple


@triton.jit
def unpack_sizes(packed: tl.tuple) -> Sizes:
    return Sizes(*[(size >> 1) - 1 for size in packed])


@triton.jit
def run_channels(
    bundle: tl.tensor, run: tl.tensor, lane: tl.tensor, tiling: tl.constexpr
) -> tl.tuple:
    """The channel in a lane of one of the bundle's runs, and whether there is one."""
    in_segment = run % tiling.segment_runs * tiling.run_channels + lane
    in_bundle = run // tiling.segment_runs * tiling.segment_channels + in_segment
    channel = bundle * tiling.bundle_channels + in_bundle
    present = (in_segment < tiling.segment_channels) & (in_bundle < tiling.bundle_channels)
    return channel, (present & (channel < tiling.channels)) | tiling.channels_fit


@triton.jit
def tile_rows(
    tile: tl.tensor, bundle: tl.tensor, block: tl.tensor, sizes: Sizes, tiling: tl.constexpr
) -> Rows:
    row = tl.arange(0, tiling.tile_pixels * tiling.block_runs)
    pixel = tile * tiling.tile_pixels + row // tiling.block_runs
    line = pixel // sizes.out_width
    batch_index = line // sizes.out_height
    top = (line - batch_index * sizes.out_height) * sizes.stride_y - sizes.padding_y
    left = (pixel - line * sizes.out_width) * sizes.stride_x - sizes.padding_x

    run = block * tiling.block_runs + row % tiling.block_runs
    first_channel, run_exists = run_channels(bundle, run, 0, tiling)
    offset_group = first_channel // (tiling.channels // tiling.offset_groups)
    lane = tl.arange(0, tiling.run_channels)
    channel, present = run_channels(bundle, run[:, None], lane[None, :], tiling)
    active = run_exists & (pixel < sizes.pixels)
    segment = first_channel % (tiling.channels // tiling.offset_groups) // tiling.segment_channels
    copy = (segment * tiling.segment_runs + run % tiling.segment_runs) % tiling.copies
    copy = copy.to(tl.int64) * sizes.pixels * (tiling.offset_groups * tiling.taps)
    return Rows(pixel, batch_index, top, left, offset_group, copy, active, channel, present)


@triton.jit
def own_rows(sizes: Sizes, tiling: tl.constexpr) -> tl.tuple:
    """This program's rows, their indices in a channels-last output, and which of those exist."""
    program = tl.program_id(0)
    rows = tile_rows(program // tiling.blocks, 0, program % tiling.blocks, sizes, tiling)
    index = rows.pixel.to(tl.int64)[:, None] * tiling.channels + rows.channel
    return rows, index, rows.active[:, None] & rows.present


@triton.jit
def tap_index(rows: Rows, number: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """Into a mask that is stored as [pixels, offset groups, taps]."""
    group = rows.pixel.to(tl.int64) * tiling.offset_groups + rows.offset_group
    return group * tiling.taps + number


@triton.jit
def load_float(pointer: tl.tensor, readable: tl.tensor) -> tl.tensor:
    return tl.load(pointer, readable, other=0.0).to(tl.float32)


@triton.jit
def _split(start: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """The pixel at or before a sample, and the distance from there. NaN is before any image."""
    offset = tl.where(tl.abs(offset) < _FAR, offset, -_FAR)
    whole = tl.floor(offset)
    return start + whole.to(tl.int32), offset - whole


@triton.jit
def cell_of(
    rows: Rows, tap: Tap, sizes: Sizes, with_edge: tl.constexpr, tiling: tl.constexpr
) -> Cell:
    """``with_edge`` takes in a coordinate of exactly -1, which has a slope but no value."""
    top, down = _split(tap.top, tap.y)
    left, across = _split(tap.left, tap.x)
    on_edge = ((top == -1) & (down == 0)) | ((left == -1) & (across == 0))
    near = (top >= -1) & (top < sizes.height) & (left >= -1) & (left < sizes.width) & rows.active
    if not with_edge:
        near &= ~on_edge
    top, left = tl.where(near, top, 0), tl.where(near, left, 0)
    # This also keeps Triton from blending in the product's layout, once in every warp.
    down, across = tl.where(near, down, 0.0), tl.where(near, across, 0.0)
    pixel = rows.batch_index * sizes.image_pixels + sizes.start + top * sizes.width + left
    step = tl.full((), tiling.channels, tl.int64)  # Triton 3.7 takes no constant in a tuple
    line = sizes.width * step
    has_top = (near & (top >= 0))[:, None] & rows.present
    has_bottom = (near & (top + 1 < sizes.height))[:, None] & rows.present
    has_left = (left >= 0)[:, None]
    has_right = (left + 1 < sizes.width)[:, None]
    return Cell(
        near,
        on_edge,
        pixel.to(tl.int64)[:, None] * tiling.channels + rows.channel,
        (step * 0, step, line, line + step),
        (has_top & has_left, has_top & has_right, has_bottom & has_left, has_bottom & has_right),
        (1 - down, down),
        (1 - across, across),
    )


@triton.jit
def nan_if_undefined(value: tl.tensor, tap: Tap) -> tl.tensor:
    return tl.where((tap.y != tap.y) | (tap.x != tap.x), float("nan"), value)


@triton.jit
def add_samples(
    total: tl.tensor, image: tl.tensor, rows: Rows, tap: Tap, sizes: Sizes, tiling: tl.constexpr
) -> tl.tensor:
    """Adds the tap's samples, times their mask, to a float32 tile."""
    cell = cell_of(rows, tap, sizes, False, tiling)
    mask = nan_if_undefined(tap.mask, tap)
    top_left = image + cell.index
    for corner in tl.static_range(4):
        weight = cell.weights_y[corner // 2] * mask * cell.weights_x[corner % 2]
        total += load_float(top_left + cell.steps[corner], cell.inside[corner]) * weight[:, None]
    return total
