# mypy: allow-untyped-decorators
"""Samples a channels-last image or volume. All operators share this."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from deform_compat.cuda.arguments import CallSizes
from deform_compat.cuda.kernels.rows import Rows
from deform_compat.operators.gather import FAR

_FAR = tl.constexpr(FAR)


class Level(NamedTuple):
    """One of attention's maps. It has the fields of ``CallSizes`` that sampling reads."""

    image_pixels: tl.tensor
    height: tl.tensor
    width: tl.tensor
    start: tl.tensor


class Tap(NamedTuple):
    """Where each row samples for one tap, and where the offset and mask for that are stored."""

    top: tl.tensor  # in whole pixels, so that a large image loses no precision
    left: tl.tensor
    y: tl.tensor  # from there, as floats
    x: tl.tensor
    mask: tl.tensor
    y_index: tl.tensor
    x_index: tl.tensor
    mask_index: tl.tensor


class VolumeTap(NamedTuple):
    """A ``Tap``, and the same for the axis across a volume's slices.

    Only ``tiling.rank`` tells the two apart, which mypy cannot follow.
    """

    top: tl.tensor
    left: tl.tensor
    y: tl.tensor
    x: tl.tensor
    mask: tl.tensor
    y_index: tl.tensor
    x_index: tl.tensor
    mask_index: tl.tensor
    front: tl.tensor
    z: tl.tensor
    z_index: tl.tensor


class Cell(NamedTuple):
    """The pixels around each row's position.

    The corners are in the order top left, top right, bottom left, bottom right. In a volume, those
    of the front slice are followed by those of the back one.
    """

    near: tl.tensor  # whether the position is close enough to the image to count
    on_edge: tl.tensor  # whether a coordinate is exactly -1
    index: tl.tensor  # of the first corner's channels, [rows, lanes]
    steps: tl.tuple  # from that index to each corner
    inside: tl.tuple  # whether each corner is in the image, [rows, lanes]
    weights_z: tl.tuple  # of the front and the back; an image does not use them
    weights_y: tl.tuple  # of the top and the bottom
    weights_x: tl.tuple  # of the left and the right


@triton.jit
def load_float(pointer: tl.tensor, readable: tl.tensor) -> tl.tensor:
    """Loads as float32, with zeros where nothing may be read."""
    return tl.load(pointer, readable, other=0.0).to(tl.float32)


@triton.jit
def is_finite(values: tl.tensor) -> tl.tensor:
    return tl.abs(values) < float("inf")


@triton.jit
def _pixel_and_fraction(start: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """Gives the pixel at or before a sample along one axis, and the distance from that pixel."""
    # A NaN or a huge offset moves far before the image, to where it still fits an integer.
    offset = tl.where(tl.abs(offset) < _FAR, offset, -_FAR)
    whole = tl.floor(offset)
    return start + whole.to(tl.int32), offset - whole


@triton.jit
def cell_of(
    rows: Rows,
    tap: Tap | VolumeTap,
    sizes: CallSizes | Level,
    with_edge: tl.constexpr,
    tiling: tl.constexpr,
) -> Cell:
    """With ``with_edge``, a coordinate of exactly -1 counts. It has a slope but no value."""
    top, down = _pixel_and_fraction(tap.top, tap.y)
    left, across = _pixel_and_fraction(tap.left, tap.x)
    on_top_edge = (top == -1) & (down == 0)
    on_left_edge = (left == -1) & (across == 0)
    on_edge = on_top_edge | on_left_edge
    near = (top >= -1) & (top < sizes.height) & (left >= -1) & (left < sizes.width) & rows.active
    if tiling.rank == 3:
        front, deep = _pixel_and_fraction(tap.front, tap.z)  # type: ignore[union-attr]
        on_edge |= (front == -1) & (deep == 0)
        near &= (front >= -1) & (front < sizes.depth)  # type: ignore[union-attr]
    if not with_edge:
        near &= ~on_edge

    # A position that does not count moves to the first pixel, so that its index cannot overflow.
    top = tl.where(near, top, 0)
    left = tl.where(near, left, 0)
    # These two also keep Triton from blending in the product's layout, once in every warp.
    down = tl.where(near, down, 0.0)
    across = tl.where(near, across, 0.0)

    pixel = rows.batch_index * sizes.image_pixels + sizes.start + top * sizes.width + left
    # The steps are all tensors, even the zero, because Triton 3.7 takes no constant in a tuple.
    step_right = tl.full((), tiling.channels, tl.int64)
    step_down = sizes.width * step_right
    has_top = (near & (top >= 0))[:, None] & rows.present
    has_bottom = (near & (top + 1 < sizes.height))[:, None] & rows.present
    has_left = (left >= 0)[:, None]
    has_right = (left + 1 < sizes.width)[:, None]
    cell = Cell(
        near=near,
        on_edge=on_edge,
        index=pixel.to(tl.int64)[:, None] * tiling.channels + rows.channel,
        steps=(step_right * 0, step_right, step_down, step_down + step_right),
        inside=(
            has_top & has_left,
            has_top & has_right,
            has_bottom & has_left,
            has_bottom & has_right,
        ),
        weights_z=(down, down),  # A placeholder, which _in_two_slices replaces.
        weights_y=(1 - down, down),
        weights_x=(1 - across, across),
    )
    if tiling.rank == 3:
        cell = _in_two_slices(cell, front, deep, sizes)
    return cell


@triton.jit
def _in_two_slices(square: Cell, front: tl.tensor, deep: tl.tensor, sizes: CallSizes) -> Cell:
    """Takes a cell in a volume's first slice to the slice ``front`` and to the one behind it."""
    front = tl.where(square.near, front, 0)
    deep = tl.where(square.near, deep, 0.0)
    step_back = sizes.height * square.steps[2]
    has_front = (front >= 0)[:, None]
    has_back = (front + 1 < sizes.depth)[:, None]
    steps = square.steps
    inside = square.inside
    return Cell(
        near=square.near,
        on_edge=square.on_edge,
        index=square.index + (front * step_back)[:, None],
        steps=(
            steps[0],
            steps[1],
            steps[2],
            steps[3],
            steps[0] + step_back,
            steps[1] + step_back,
            steps[2] + step_back,
            steps[3] + step_back,
        ),
        inside=(
            inside[0] & has_front,
            inside[1] & has_front,
            inside[2] & has_front,
            inside[3] & has_front,
            inside[0] & has_back,
            inside[1] & has_back,
            inside[2] & has_back,
            inside[3] & has_back,
        ),
        weights_z=(1 - deep, deep),
        weights_y=square.weights_y,
        weights_x=square.weights_x,
    )


@triton.jit
def corner_weight(
    cell: Cell, corner: tl.constexpr, mask: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    if tiling.rank == 3:
        mask *= cell.weights_z[corner // 4]
    return cell.weights_y[corner // 2 % 2] * mask * cell.weights_x[corner % 2]


@triton.jit
def nan_if_undefined(value: tl.tensor, tap: Tap | VolumeTap, tiling: tl.constexpr) -> tl.tensor:
    """Gives NaN for the rows whose position is NaN, which ``cell_of`` treats as merely outside."""
    is_undefined = (tap.y != tap.y) | (tap.x != tap.x)
    if tiling.rank == 3:
        is_undefined |= tap.z != tap.z  # type: ignore[union-attr]
    return tl.where(is_undefined, float("nan"), value)


@triton.jit
def add_samples(
    total: tl.tensor,
    image: tl.tensor,
    rows: Rows,
    tap: Tap | VolumeTap,
    sizes: CallSizes | Level,
    tiling: tl.constexpr,
) -> tl.tensor:
    """Adds the tap's samples, times their mask, to a float32 tile."""
    cell = cell_of(rows, tap, sizes, with_edge=False, tiling=tiling)
    mask = nan_if_undefined(tap.mask, tap, tiling)
    first_corner = image + cell.index
    for corner in tl.static_range(len(cell.steps)):
        weight = corner_weight(cell, corner, mask, tiling)
        values = load_float(first_corner + cell.steps[corner], cell.inside[corner])
        total += values * weight[:, None]
    return total
