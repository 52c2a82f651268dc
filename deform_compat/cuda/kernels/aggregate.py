# mypy: allow-untyped-decorators
"""The DCNv3/v4 kernels. A program takes one block of channels for one tile of pixels."""

from __future__ import annotations

import triton
import triton.language as tl

from deform_compat.cuda.arguments import CallSizes, OffsetScale, SumBuffers, WantedFlags
from deform_compat.cuda.kernels.gradients import add_gradients
from deform_compat.cuda.kernels.rows import Rows, mask_index_of, program_rows, unpack, unpack_sizes
from deform_compat.cuda.kernels.sampling import Tap, add_samples, load_float

# Slices of a larger tensor are aligned at some image sizes and not at others.
_kernel = triton.jit(do_not_specialize_on_alignment=["offset", "mask"])


@triton.jit
def _read_tap(
    offset: tl.tensor,
    mask: tl.tensor,
    scale: OffsetScale,
    rows: Rows,
    tap_number: tl.tensor,
    sizes: CallSizes,
    tiling: tl.constexpr,
) -> Tap:
    mask_index = mask_index_of(rows, tap_number, tiling)
    place = tap_number  # in the window, counted down each column in turn
    if tiling.taps < tiling.kernel_height * tiling.kernel_width:  # The centre is left out.
        center = tiling.kernel_width // 2 * tiling.kernel_height + tiling.kernel_height // 2
        place = tl.where(tap_number < center, tap_number, tap_number + 1)
    center_y = sizes.dilation_y * (tiling.kernel_height - 1) // 2
    center_x = sizes.dilation_x * (tiling.kernel_width - 1) // 2
    from_center_y = place % tiling.kernel_height * sizes.dilation_y - center_y
    from_center_x = place // tiling.kernel_height * sizes.dilation_x - center_x

    # The scale multiplies both the offset and the tap's distance from the centre. With a whole
    # scale, that distance is added to the integers, which is exact. With any other scale,
    # ``whole_scale`` is zero, and the distance is added to the floats.
    magnitude = unpack(scale.packed_whole)
    whole_scale = tl.where(scale.value < 0, -magnitude, magnitude)
    in_floats = (whole_scale == 0).to(tl.int32)
    top = rows.top + center_y + whole_scale * from_center_y
    left = rows.left + center_x + whole_scale * from_center_x

    x_index = 2 * mask_index
    offset_y = load_float(offset + x_index + 1, rows.active)
    y = (offset_y + in_floats * from_center_y) * scale.value
    offset_x = load_float(offset + x_index, rows.active)
    x = (offset_x + in_floats * from_center_x) * scale.value
    mask_value = load_float(mask + mask_index, rows.active)
    y_index = x_index + 1
    return Tap(top, left, y, x, mask_value, y_index, x_index, mask_index)


@_kernel
def aggregate_forward(
    image: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    output: tl.tensor,
    offset_scale: tl.tuple,
    packed_sizes: tl.tuple,
    tiling: tl.constexpr,
) -> None:
    scale = OffsetScale(*offset_scale)
    sizes = unpack_sizes(packed_sizes)
    rows, index, exists = program_rows(sizes, tiling)
    total = tl.full(index.shape, 0, tl.float32)
    for tap_number in range(tiling.taps):
        tap = _read_tap(offset, mask, scale, rows, tap_number, sizes, tiling)
        total = add_samples(total, image, rows, tap, sizes, tiling)
    tl.store(output + index, total, exists)


@_kernel
def aggregate_backward(
    grad_output: tl.tensor,
    image: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    sum_buffers: tl.tuple,
    wanted_flags: tl.tuple,
    offset_scale: tl.tuple,
    packed_sizes: tl.tuple,
    zero_edge: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    sums = SumBuffers(*sum_buffers)
    wanted = WantedFlags(*wanted_flags)
    scale = OffsetScale(*offset_scale)
    sizes = unpack_sizes(packed_sizes)
    rows, index, exists = program_rows(sizes, tiling)
    grad = load_float(grad_output + index, exists)
    for tap_number in range(tiling.taps):
        tap = _read_tap(offset, mask, scale, rows, tap_number, sizes, tiling)
        add_gradients(
            grad,
            image,
            sums,
            wanted,
            rows,
            tap,
            sizes,
            scale_y=scale.value,
            scale_x=scale.value,
            zero_edge=zero_edge,
            tiling=tiling,
        )
