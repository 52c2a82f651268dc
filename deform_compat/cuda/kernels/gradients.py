# mypy: allow-untyped-decorators
"""Takes the gradient of a tile of samples back to the image, the offsets and the mask.

``cuda/sums.py`` says how the sums come to repeat bit for bit in deterministic mode.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deform_compat.cuda.arguments import CallSizes, SumBuffers, WantedFlags
from deform_compat.cuda.kernels import sampling
from deform_compat.cuda.kernels.rows import Rows
from deform_compat.cuda.kernels.sampling import Cell, Level, Tap, VolumeTap, load_float


@triton.jit
def add_gradients(
    grad: tl.tensor,
    image: tl.tensor,
    sums: SumBuffers,
    wanted: WantedFlags,
    rows: Rows,
    tap: Tap | VolumeTap,
    sizes: CallSizes | Level,
    scale_y: tl.tensor,
    scale_x: tl.tensor,
    zero_edge: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """An offset of 1 moves a sample by ``scale_y`` or ``scale_x`` pixels."""
    if wanted.image > 0:
        _spread_to_image(grad, sums, rows, tap, sizes, tiling)
    if wanted.offset + wanted.mask > 0:
        cell = sampling.cell_of(rows, tap, sizes, with_edge=not zero_edge, tiling=tiling)
        value, slope_y, slope_x = _value_and_slopes(grad, image, cell, first_corner=0)
        if tiling.rank == 3:
            back_value, back_slope_y, back_slope_x = _value_and_slopes(
                grad, image, cell, first_corner=4
            )
            front_weight, back_weight = cell.weights_z
            slope_z = back_value - value
            value = value * front_weight + back_value * back_weight
            slope_y = slope_y * front_weight + back_slope_y * back_weight
            slope_x = slope_x * front_weight + back_slope_x * back_weight
        if wanted.offset > 0:
            # A copy of the offsets' gradient has a value for each axis where the mask's has one.
            offsets = sums.offset + tiling.rank * rows.copy_start
            if tiling.rank == 3:
                grad_z = tl.where(cell.near, slope_z * tap.mask, 0.0)
                z_index = tap.z_index  # type: ignore[union-attr]
                _add_share(offsets + z_index, grad_z, rows.active, tiling)
            grad_y = tl.where(cell.near, slope_y * tap.mask * scale_y, 0.0)
            grad_x = tl.where(cell.near, slope_x * tap.mask * scale_x, 0.0)
            _add_share(offsets + tap.y_index, grad_y, rows.active, tiling)
            _add_share(offsets + tap.x_index, grad_x, rows.active, tiling)
        if wanted.mask > 0:
            grad_mask = tl.where(cell.on_edge, 0.0, value)
            grad_mask = sampling.nan_if_undefined(grad_mask, tap, tiling)
            _add_share(sums.mask + tap.mask_index + rows.copy_start, grad_mask, rows.active, tiling)


@triton.jit
def _value_and_slopes(
    grad: tl.tensor, image: tl.tensor, cell: Cell, first_corner: tl.constexpr
) -> tl.tuple:
    """Gives the bilinear sample of four corners, and its slopes along y and x.

    Each is a sum over a row's channels, times the gradient.
    """
    pointers = image + cell.index
    top_left = _dot_with_corner(grad, pointers, cell, first_corner)
    top_right = _dot_with_corner(grad, pointers, cell, first_corner + 1)
    bottom_left = _dot_with_corner(grad, pointers, cell, first_corner + 2)
    bottom_right = _dot_with_corner(grad, pointers, cell, first_corner + 3)
    top_weight, bottom_weight = cell.weights_y
    left_weight, right_weight = cell.weights_x
    top = top_left * left_weight + top_right * right_weight
    bottom = bottom_left * left_weight + bottom_right * right_weight
    slope_x = (top_right - top_left) * top_weight
    slope_x += (bottom_right - bottom_left) * bottom_weight
    return top * top_weight + bottom * bottom_weight, bottom - top, slope_x


@triton.jit
def _dot_with_corner(
    grad: tl.tensor, pointers: tl.tensor, cell: Cell, corner: tl.constexpr
) -> tl.tensor:
    values = load_float(pointers + cell.steps[corner], cell.inside[corner])
    return tl.sum(grad * values, axis=1)


@triton.jit
def _spread_to_image(
    grad: tl.tensor,
    sums: SumBuffers,
    rows: Rows,
    tap: Tap | VolumeTap,
    sizes: CallSizes | Level,
    tiling: tl.constexpr,
) -> None:
    cell = sampling.cell_of(rows, tap, sizes, with_edge=False, tiling=tiling)
    for corner in tl.static_range(len(cell.steps)):
        weight = sampling.corner_weight(cell, corner, tap.mask, tiling)
        share = grad * weight[:, None]
        inside = cell.inside[corner]
        index = cell.index + cell.steps[corner]
        if tiling.repeatable:
            # Finite shares are added as integers. Only the others are left for the floats.
            finite = sampling.is_finite(share)
            in_units = tl.where(finite, share, 0.0) * tl.load(sums.units)
            add_atomically(sums.image_integers, index, in_units.to(tl.int64), inside, tiling)
            inside &= ~finite
        add_atomically(sums.image_floats, index, share, inside, tiling)


@triton.jit
def add_atomically(
    total: tl.tensor, index: tl.tensor, values: tl.tensor, exists: tl.tensor, tiling: tl.constexpr
) -> None:
    pointers = total + index
    if not tiling.vector_atomics:
        # Here an atomic takes one value, so neighbouring threads must get neighbouring addresses.
        # Triton lays the tile out that way if the pointers seem to be aligned to only 4 bytes.
        pointers = tl.multiple_of(pointers, [4, 4])
    tl.atomic_add(pointers, values, exists, sem="relaxed")


@triton.jit
def _add_share(
    pointer: tl.tensor, share: tl.tensor, active: tl.tensor, tiling: tl.constexpr
) -> None:
    """Adds each row's share to the gradient of an offset or of the mask."""
    if tiling.run_is_offset_group or tiling.repeatable:
        tl.store(pointer, share, active)  # No other row has a share in this element.
    else:
        tl.atomic_add(pointer, share, active, sem="relaxed")
