# mypy: allow-untyped-decorators
"""The attention kernels. They tile as the aggregation does, with queries for pixels.

A head is an offset group, and a point is a tap. A query's points run through the levels in turn,
and ``ends`` has the running totals of the levels' points.

The kernels read the levels' sizes themselves, so that the host never waits for them. Those sizes
may therefore be anything: if they do not fit the value, nothing is sampled and the output is NaN.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deform_compat.cuda.arguments import CallSizes, SumBuffers, WantedFlags
from deform_compat.cuda.kernels.gradients import add_gradients
from deform_compat.cuda.kernels.rows import Rows, mask_index_of, program_rows, unpack_sizes
from deform_compat.cuda.kernels.sampling import Level, Tap, add_samples, is_finite, load_float
from deform_compat.operators.attention.levels import MOST_SIDE

_MOST_SIDE = tl.constexpr(MOST_SIDE)
# Slices of a larger tensor are aligned at some sizes and not at others.
_kernel = triton.jit(do_not_specialize_on_alignment=["shapes", "locations", "weights"])


@triton.jit
def _levels_fit(shapes: tl.tensor, sizes: CallSizes, ends: tl.constexpr) -> tl.tensor:
    """Says whether every side is in range, and the levels' pixels add up to the value's."""
    pixels_left = tl.cast(sizes.image_pixels, tl.int64)
    fit = pixels_left >= 0
    for level_number in tl.static_range(len(ends)):
        height = tl.load(shapes + 2 * level_number)
        width = tl.load(shapes + 2 * level_number + 1)
        fit &= (tl.minimum(height, width) >= 0) & (tl.maximum(height, width) <= _MOST_SIDE)
        pixels_left -= height * width
    return fit & (pixels_left == 0)


@triton.jit
def _before_first_level(sizes: CallSizes) -> Level:
    zero = tl.full((), 0, tl.int32)
    return Level(sizes.image_pixels, height=zero, width=zero, start=zero)


@triton.jit
def _end_of_level(level_number: tl.tensor, ends: tl.constexpr) -> tl.tensor:
    """Gives ``ends[level_number]``. Triton cannot index a tuple with a run-time value."""
    end = tl.full((), 0, tl.int32)
    for candidate in tl.static_range(len(ends)):
        end = tl.where(level_number == candidate, ends[candidate], end)
    return end


@triton.jit
def _read_level(
    shapes: tl.tensor, level_number: tl.tensor, fit: tl.tensor, previous: Level
) -> Level:
    """Gives the level that follows ``previous``. It is empty unless the levels fit."""
    height = tl.load(shapes + 2 * level_number, fit, other=0).to(tl.int32)
    width = tl.load(shapes + 2 * level_number + 1, fit, other=0).to(tl.int32)
    start = previous.start + previous.height * previous.width
    return Level(previous.image_pixels, height, width, start)


@triton.jit
def _read_point(
    locations: tl.tensor,
    weights: tl.tensor,
    rows: Rows,
    point: tl.tensor,
    level: Level,
    skips_nan: tl.constexpr,
    tiling: tl.constexpr,
) -> Tap:
    weight_index = mask_index_of(rows, point, tiling)
    x_index = 2 * weight_index
    given_y = load_float(locations + x_index + 1, rows.active)
    given_x = load_float(locations + x_index, rows.active)
    weight = load_float(weights + weight_index, rows.active)
    y = given_y * level.height - 0.5
    x = given_x * level.width - 0.5
    near = (y > -1) & (y < level.height) & (x > -1) & (x < level.width)
    if skips_nan:
        weight = tl.where(near, weight, 0.0)
    else:
        finite = is_finite(given_y) & is_finite(given_x)
        weight = tl.where(finite, weight, float("nan"))
    origin = tl.zeros_like(rows.pixel)
    # A point that is off its level moves to -1, where it has neither value nor slope.
    y = tl.where(near, y, -1.0)
    x = tl.where(near, x, -1.0)
    return Tap(
        top=origin,
        left=origin,
        y=y,
        x=x,
        mask=weight,
        y_index=x_index + 1,
        x_index=x_index,
        mask_index=weight_index,
    )


@_kernel
def attention_forward(
    value: tl.tensor,
    shapes: tl.tensor,
    locations: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    packed_sizes: tl.tuple,
    ends: tl.constexpr,
    skips_nan: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    sizes = unpack_sizes(packed_sizes)
    rows, index, exists = program_rows(sizes, tiling)
    fit = _levels_fit(shapes, sizes, ends)
    total = tl.full(index.shape, 0, tl.float32)
    point = tl.full((), 0, tl.int32)
    level = _before_first_level(sizes)
    for level_number in range(len(ends)):
        end = _end_of_level(level_number, ends)
        level = _read_level(shapes, level_number, fit, level)
        while point < end:
            tap = _read_point(locations, weights, rows, point, level, skips_nan, tiling)
            total = add_samples(total, value, rows, tap, level, tiling)
            point += 1
    tl.store(output + index, tl.where(fit, total, float("nan")), exists)


@_kernel
def attention_backward(
    grad_output: tl.tensor,
    value: tl.tensor,
    shapes: tl.tensor,
    locations: tl.tensor,
    weights: tl.tensor,
    sum_buffers: tl.tuple,
    wanted_flags: tl.tuple,
    packed_sizes: tl.tuple,
    ends: tl.constexpr,
    skips_nan: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    sums = SumBuffers(*sum_buffers)
    wanted = WantedFlags(*wanted_flags)
    sizes = unpack_sizes(packed_sizes)
    rows, index, exists = program_rows(sizes, tiling)
    fit = _levels_fit(shapes, sizes, ends)
    grad = load_float(grad_output + index, exists)
    point = tl.full((), 0, tl.int32)
    level = _before_first_level(sizes)
    for level_number in range(len(ends)):
        end = _end_of_level(level_number, ends)
        level = _read_level(shapes, level_number, fit, level)
        while point < end:
            tap = _read_point(locations, weights, rows, point, level, skips_nan, tiling)
            add_gradients(
                grad,
                value,
                sums,
                wanted,
                rows,
                tap,
                level,
                scale_y=level.height,
                scale_x=level.width,
                zero_edge=True,
                tiling=tiling,
            )
            point += 1
