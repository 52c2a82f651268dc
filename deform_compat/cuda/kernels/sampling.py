# mypy: allow-untyped-decorators
"""Bilinear sampling of a channels-last image and its gradients, shared by both operators.

A tile of samples is [rows, run_channels], with a row for each run of each pixel.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl


class Sizes(NamedTuple):
    """All that may change without a new compilation."""

    pixels: tl.tensor  # of the output, over the whole batch
    height: tl.tensor
    width: tl.tensor
    out_height: tl.tensor
    out_width: tl.tensor
    stride_y: tl.tensor
    stride_x: tl.tensor
    padding_y: tl.tensor
    padding_x: tl.tensor
    dilation_y: tl.tensor
    dilation_x: tl.tensor


class Rows(NamedTuple):
    """What each row of a tile stands for."""

    pixel: tl.tensor  # of the output, over the whole batch
    batch_index: tl.tensor
    top: tl.tensor  # of the window, in the image
    left: tl.tensor
    offset_group: tl.tensor
    active: tl.tensor  # false where the tile overhangs the pixels or the channels
    channel: tl.tensor  # [rows, run_channels]
    present: tl.tensor  # the same, and false for the padding of a run


class Tap(NamedTuple):
    """Where each row samples for one tap, and where the offset and mask for that are stored."""

    y: tl.tensor
    x: tl.tensor
    mask: tl.tensor
    y_index: tl.tensor
    x_index: tl.tensor
    mask_index: tl.tensor


class Cell(NamedTuple):
    """The four pixels around a position."""

    near: tl.tensor  # whether any of them counts
    top: tl.tensor
    left: tl.tensor
    down: tl.tensor  # the position's fraction
    across: tl.tensor
    index: tl.tensor  # of the top left pixel's channels, [rows, run_channels]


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
    return Rows(pixel, batch_index, top, left, offset_group, active, channel, present)


@triton.jit
def load_float(pointer: tl.tensor, readable: tl.tensor) -> tl.tensor:
    return tl.load(pointer, readable, other=0.0).to(tl.float32)


@triton.jit
def _cell(
    rows: Rows, tap: Tap, sizes: Sizes, with_edge: tl.constexpr, tiling: tl.constexpr
) -> Cell:
    """``with_edge`` takes in a coordinate of exactly -1, which has a slope but no value."""
    if with_edge:  # noqa: SIM108
        near = (tap.y >= -1) & (tap.x >= -1)
    else:
        near = (tap.y > -1) & (tap.x > -1)
    # NaN fails every comparison, so neither it nor a huge value ever becomes an integer.
    near = near & (tap.y < sizes.height) & (tap.x < sizes.width) & rows.active
    y = tl.where(near, tap.y, 0.0)
    x = tl.where(near, tap.x, 0.0)
    top = tl.floor(y).to(tl.int32)
    left = tl.floor(x).to(tl.int32)
    pixel = (rows.batch_index * sizes.height + top) * sizes.width + left
    index = pixel.to(tl.int64)[:, None] * tiling.channels + rows.channel
    return Cell(near, top, left, y - tl.floor(y), x - tl.floor(x), index)


@triton.jit
def _corner(
    rows: Rows, cell: Cell, corner: tl.constexpr, sizes: Sizes, tiling: tl.constexpr
) -> tl.tuple:
    """Its distance from the cell's index, where it is in the image, and its two weights."""
    below: tl.constexpr = corner // 2
    right: tl.constexpr = corner % 2
    y = cell.top + below
    x = cell.left + right
    inside = cell.near & (y >= 0) & (y < sizes.height) & (x >= 0) & (x < sizes.width)
    step = (below * sizes.width + right).to(tl.int64) * tiling.channels
    weight_y = cell.down if below else 1 - cell.down
    weight_x = cell.across if right else 1 - cell.across
    return step, inside[:, None] & rows.present, weight_y, weight_x


@triton.jit
def _nan_if_undefined(value: tl.tensor, tap: Tap) -> tl.tensor:
    return tl.where((tap.y != tap.y) | (tap.x != tap.x), float("nan"), value)


@triton.jit
def add_samples(
    total: tl.tensor, image: tl.tensor, rows: Rows, tap: Tap, sizes: Sizes, tiling: tl.constexpr
) -> tl.tensor:
    """Adds the tap's samples, times their mask, to a float32 tile."""
    cell = _cell(rows, tap, sizes, False, tiling)
    mask = _nan_if_undefined(tap.mask, tap)
    for corner in tl.static_range(4):
        step, readable, weight_y, weight_x = _corner(rows, cell, corner, sizes, tiling)
        values = tl.load(image + cell.index + step, readable, other=0.0).to(tl.float32)
        total += values * (weight_y * mask * weight_x)[:, None]
    return total


@triton.jit
def spread_to_image(
    grad: tl.tensor, grad_image: tl.tensor, rows: Rows, tap: Tap, sizes: Sizes, tiling: tl.constexpr
) -> None:
    """Adds the samples' gradient to the pixels that they came from."""
    cell = _cell(rows, tap, sizes, False, tiling)
    for corner in tl.static_range(4):
        step, writable, weight_y, weight_x = _corner(rows, cell, corner, sizes, tiling)
        share = grad * (weight_y * tap.mask * weight_x)[:, None]
        tl.atomic_add(grad_image + cell.index + step, share, writable, sem="relaxed")


@triton.jit
def write_tap_gradients(
    grad: tl.tensor,
    image: tl.tensor,
    grad_offset: tl.tensor,
    grad_mask: tl.tensor,
    wanted: tl.tuple,
    offset_scale: tl.tensor,
    rows: Rows,
    tap: Tap,
    sizes: Sizes,
    zero_edge: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """From the samples' gradient, those of offset and mask. ``wanted`` is (image, offset, mask)."""
    cell = _cell(rows, tap, sizes, not zero_edge, tiling)
    value = tl.full(tap.y.shape, 0, tl.float32)
    slope_y = value
    slope_x = value
    for corner in tl.static_range(4):
        step, readable, weight_y, weight_x = _corner(rows, cell, corner, sizes, tiling)
        values = tl.load(image + cell.index + step, readable, other=0.0).to(tl.float32)
        overlap = tl.sum(values * grad, axis=1)
        value += overlap * weight_y * weight_x
        slope_y += overlap * weight_x * (corner // 2 * 2 - 1)
        slope_x += overlap * weight_y * (corner % 2 * 2 - 1)
    if wanted[1]:
        slope_y = tl.where(cell.near, slope_y * tap.mask * offset_scale, 0.0)
        slope_x = tl.where(cell.near, slope_x * tap.mask * offset_scale, 0.0)
        _write_share(grad_offset + tap.y_index, slope_y, rows.active, tiling)
        _write_share(grad_offset + tap.x_index, slope_x, rows.active, tiling)
    if wanted[2]:
        value = _nan_if_undefined(tl.where((tap.y == -1) | (tap.x == -1), 0.0, value), tap)
        _write_share(grad_mask + tap.mask_index, value, rows.active, tiling)


@triton.jit
def _write_share(
    pointer: tl.tensor, share: tl.tensor, active: tl.tensor, tiling: tl.constexpr
) -> None:
    if tiling.run_is_offset_group:
        tl.store(pointer, share, active)
    else:
        tl.atomic_add(pointer, share, active, sem="relaxed")
