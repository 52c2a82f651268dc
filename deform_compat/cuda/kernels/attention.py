# mypy: allow-untyped-decorators
"""The attention kernels: DCNv3's tiles, with queries for pixels and heads for groups.

The levels' sizes are read here, so the host never waits for them, and never vouches for them.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deform_compat.cuda.kernels import sampling
from deform_compat.cuda.kernels.gradients import add_gradients
from deform_compat.cuda.kernels.sampling import Level, Rows, Sizes, Tap, add_samples, load_float
from deform_compat.operators.attention.levels import MOST_SIDE

_MOST_SIDE = tl.constexpr(MOST_SIDE)
# Slices of a larger tensor are aligned at some sizes and not at others.
_kernel = triton.jit(do_not_specialize_on_alignment=["shapes", "locations", "weights"])


@triton.jit
def _levels_fit(shapes: tl.tensor, sizes: Sizes, ends: tl.constexpr) -> tl.tensor:
    left = sizes.image_pixels.to(tl.int64)
    fit = left >= 0
    for level in tl.static_range(len(ends)):
        height, width = tl.load(shapes + 2 * level), tl.load(shapes + 2 * level + 1)
        fit &= (tl.minimum(height, width) >= 0) & (tl.maximum(height, width) <= _MOST_SIDE)
        left -= height * width
    return fit & (left == 0)


@triton.jit
def _read_level(
    shapes: tl.tensor, index: tl.tensor, fit: tl.tensor, last: Level, ends: tl.constexpr
) -> tl.tuple:
    """The next level, which is empty unless they all fit, and the number after its last sample."""
    end = tl.full((), 0, tl.int32)
    for level in tl.static_range(len(ends)):
        end = tl.where(index == level, ends[level], end)
    height = tl.load(shapes + 2 * index, fit, other=0).to(tl.int32)
    width = tl.load(shapes + 2 * index + 1, fit, other=0).to(tl.int32)
    return Level(last.image_pixels, height, width, last.start + last.height * last.width), end


@triton.jit
def _read_sample(
    locations: tl.tensor, weights: tl.tensor, rows: Rows, number: tl.tensor, level: Level,
    skips_nan: tl.constexpr, tiling: tl.constexpr,
) -> Tap:  # fmt: skip
    """One that is off its level moves to -1, which has neither value nor slope."""
    index = sampling.tap_index(rows, number, tiling)
    given_y = load_float(locations + 2 * index + 1, rows.active)
    given_x = load_float(locations + 2 * index, rows.active)
    weight = load_float(weights + index, rows.active)
    y, x = given_y * level.height - 0.5, given_x * level.width - 0.5
    near = (y > -1) & (y < level.height) & (x > -1) & (x < level.width)
    if skips_nan:
        weight = tl.where(near, weight, 0.0)
    else:
        finite = (tl.abs(given_y) < float("inf")) & (tl.abs(given_x) < float("inf"))
        weight = tl.where(finite, weight, float("nan"))
    origin = tl.zeros_like(rows.pixel)
    y, x = tl.where(near, y, -1.0), tl.where(near, x, -1.0)
    return Tap(origin, origin, y, x, weight, 2 * index + 1, 2 * index, index)


@_kernel
def attention_forward(
    value: tl.tensor, shapes: tl.tensor, locations: tl.tensor, weights: tl.tensor,
    output: tl.tensor, packed_sizes: tl.tuple, ends: tl.constexpr, skips_nan: tl.constexpr,
    tiling: tl.constexpr,
) -> None:  # fmt: skip
    """``ends`` are the running totals of the levels' points."""
    sizes = sampling.unpack_sizes(packed_sizes)
    rows, index, exists = sampling.own_rows(sizes, tiling)
    fit = _levels_fit(shapes, sizes, ends)
    total = tl.full(index.shape, 0, tl.float32)
    number = tl.full((), 0, tl.int32)
    level = Level(sizes.image_pixels, number, number, number)
    for place in range(len(ends)):
        level, end = _read_level(shapes, place, fit, level, ends)
        while number < end:
            tap = _read_sample(locations, weights, rows, number, level, skips_nan, tiling)
            total = add_samples(total, value, rows, tap, level, tiling)
            number += 1
    tl.store(output + index, tl.where(fit, total, float("nan")), exists)


@_kernel
def attention_backward(
    grad_output: tl.tensor, value: tl.tensor, shapes: tl.tensor, locations: tl.tensor,
    weights: tl.tensor, sums: tl.tuple, wanted: tl.tuple, packed_sizes: tl.tuple,
    ends: tl.constexpr, skips_nan: tl.constexpr, tiling: tl.constexpr,
) -> None:  # fmt: skip
    sizes = sampling.unpack_sizes(packed_sizes)
    rows, index, exists = sampling.own_rows(sizes, tiling)
    fit = _levels_fit(shapes, sizes, ends)
    grad = load_float(grad_output + index, exists)
    number = tl.full((), 0, tl.int32)
    level = Level(sizes.image_pixels, number, number, number)
    for place in range(len(ends)):
        level, end = _read_level(shapes, place, fit, level, ends)
        while number < end:
            tap = _read_sample(locations, weights, rows, number, level, skips_nan, tiling)
            scales = level.height, level.width
            add_gradients(grad, value, sums, wanted, scales, rows, tap, level, True, tiling)
            number += 1
