# mypy: allow-untyped-decorators
"""Takes a tile of samples' gradient back to the image, the offsets and the mask.

``sums`` has the tensors of ``cuda/sums.py``, which says how they come to repeat.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deform_compat.cuda.kernels import sampling
from deform_compat.cuda.kernels.sampling import Rows, Sizes, Tap, load_float


@triton.jit
def add_gradients(
    grad: tl.tensor, image: tl.tensor, sums: tl.tuple, wanted: tl.tuple, scales: tl.tuple,
    rows: Rows, tap: Tap, sizes: Sizes, zero_edge: tl.constexpr, tiling: tl.constexpr,
) -> None:  # fmt: skip
    """``wanted`` is (image, offset, mask). ``scales`` are an offset's unit in pixels: (y, x)."""
    wants_image, wants_offset, wants_mask = wanted
    _, _, _, grad_offset, grad_mask = sums
    if wants_image > 0:
        _spread_to_image(grad, sums, rows, tap, sizes, tiling)
    if wants_offset + wants_mask > 0:
        cell = sampling.cell_of(rows, tap, sizes, not zero_edge, tiling)
        pointers = image + cell.index
        top_left = tl.sum(grad * load_float(pointers, cell.inside[0]), axis=1)
        top_right = tl.sum(grad * load_float(pointers + cell.steps[1], cell.inside[1]), axis=1)
        bottom_left = tl.sum(grad * load_float(pointers + cell.steps[2], cell.inside[2]), axis=1)
        bottom_right = tl.sum(grad * load_float(pointers + cell.steps[3], cell.inside[3]), axis=1)
        top = top_left * cell.weights_x[0] + top_right * cell.weights_x[1]
        bottom = bottom_left * cell.weights_x[0] + bottom_right * cell.weights_x[1]
        if wants_offset > 0:
            scale_y, scale_x = scales
            slope_x = (top_right - top_left) * cell.weights_y[0]
            slope_x += (bottom_right - bottom_left) * cell.weights_y[1]
            slope_y = tl.where(cell.near, (bottom - top) * tap.mask * scale_y, 0.0)
            slope_x = tl.where(cell.near, slope_x * tap.mask * scale_x, 0.0)
            _write_share(grad_offset + tap.y_index + 2 * rows.copy, slope_y, rows.active, tiling)
            _write_share(grad_offset + tap.x_index + 2 * rows.copy, slope_x, rows.active, tiling)
        if wants_mask > 0:
            value = top * cell.weights_y[0] + bottom * cell.weights_y[1]
            value = sampling.nan_if_undefined(tl.where(cell.on_edge, 0.0, value), tap)
            _write_share(grad_mask + tap.mask_index + rows.copy, value, rows.active, tiling)


@triton.jit
def _spread_to_image(
    grad: tl.tensor, sums: tl.tuple, rows: Rows, tap: Tap, sizes: Sizes, tiling: tl.constexpr
) -> None:
    floats, integers, units, _, _ = sums
    cell = sampling.cell_of(rows, tap, sizes, False, tiling)
    for corner in tl.static_range(4):
        weight = cell.weights_y[corner // 2] * tap.mask * cell.weights_x[corner % 2]
        share, inside = grad * weight[:, None], cell.inside[corner]
        index = cell.index + cell.steps[corner]
        if tiling.repeatable:
            finite = tl.abs(share) < float("inf")
            whole = (tl.where(finite, share, 0.0) * tl.load(units)).to(tl.int64)
            add_atomically(integers, index, whole, inside, tiling)
            inside &= ~finite
        add_atomically(floats, index, share, inside, tiling)


@triton.jit
def add_atomically(
    total: tl.tensor, index: tl.tensor, tile: tl.tensor, exists: tl.tensor, tiling: tl.constexpr
) -> None:
    """Where an atomic takes one value, neighbouring threads must get neighbouring addresses."""
    pointers = total + index
    if not tiling.vector_atomics:
        pointers = tl.multiple_of(pointers, [4, 4])
    tl.atomic_add(pointers, tile, exists, sem="relaxed")


@triton.jit
def _write_share(
    pointer: tl.tensor, share: tl.tensor, active: tl.tensor, tiling: tl.constexpr
) -> None:
    if tiling.run_is_offset_group or tiling.repeatable:
        tl.store(pointer, share, active)
    else:
        tl.atomic_add(pointer, share, active, sem="relaxed")
