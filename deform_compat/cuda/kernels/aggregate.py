# mypy: allow-untyped-decorators
"""The DCNv3/v4 kernels. A program takes a block of channels of a tile of pixels."""

from __future__ import annotations

import triton
import triton.language as tl

from deform_compat.cuda.kernels import sampling
from deform_compat.cuda.kernels.gradients import add_gradients
from deform_compat.cuda.kernels.sampling import Rows, Sizes, Tap, add_samples, load_float

# Slices of a larger tensor are aligned at some image sizes and not at others.
_kernel = triton.jit(do_not_specialize_on_alignment=["offset", "mask"])


@triton.jit
def _read_tap(
    offset: tl.tensor, mask: tl.tensor, scales: tl.tuple, rows: Rows, number: tl.tensor,
    sizes: Sizes, tiling: tl.constexpr,
) -> Tap:  # fmt: skip
    index = sampling.tap_index(rows, number, tiling)
    place = number
    if tiling.taps < tiling.kernel_height * tiling.kernel_width:  # the centre is left out
        center = tiling.kernel_width // 2 * tiling.kernel_height + tiling.kernel_height // 2
        place = tl.where(number < center, number, number + 1)
    center_y = sizes.dilation_y * (tiling.kernel_height - 1) // 2
    center_x = sizes.dilation_x * (tiling.kernel_width - 1) // 2
    from_center_y = place % tiling.kernel_height * sizes.dilation_y - center_y
    from_center_x = place // tiling.kernel_height * sizes.dilation_x - center_x
    # A whole scale keeps the taps in integers. Otherwise it is zero.
    scale, packed = scales
    magnitude = (packed >> 1) - 1
    whole_scale = tl.where(scale < 0, -magnitude, magnitude)
    moves = (whole_scale == 0).to(tl.int32)
    return Tap(
        rows.top + center_y + whole_scale * from_center_y,
        rows.left + center_x + whole_scale * from_center_x,
        (load_float(offset + 2 * index + 1, rows.active) + moves * from_center_y) * scale,
        (load_float(offset + 2 * index, rows.active) + moves * from_center_x) * scale,
        load_float(mask + index, rows.active),
        2 * index + 1,
        2 * index,
        index,
    )


@_kernel
def aggregate_forward(
    image: tl.tensor, offset: tl.tensor, mask: tl.tensor, output: tl.tensor, scales: tl.tuple,
    packed_sizes: tl.tuple, tiling: tl.constexpr,
) -> None:  # fmt: skip
    sizes = sampling.unpack_sizes(packed_sizes)
    rows, index, exists = sampling.own_rows(sizes, tiling)
    total = tl.full(index.shape, 0, tl.float32)
    for number in range(tiling.taps):
        tap = _read_tap(offset, mask, scales, rows, number, sizes, tiling)
        total = add_samples(total, image, rows, tap, sizes, tiling)
    tl.store(output + index, total, exists)


@_kernel
def aggregate_backward(
    grad_output: tl.tensor, image: tl.tensor, offset: tl.tensor, mask: tl.tensor, sums: tl.tuple,
    wanted: tl.tuple, scales: tl.tuple, packed_sizes: tl.tuple, zero_edge: tl.constexpr,
    tiling: tl.constexpr,
) -> None:  # fmt: skip
    sizes = sampling.unpack_sizes(packed_sizes)
    rows, index, exists = sampling.own_rows(sizes, tiling)
    units = scales[0], scales[0]
    grad = load_float(grad_output + index, exists)
    for number in range(tiling.taps):
        tap = _read_tap(offset, mask, scales, rows, number, sizes, tiling)
        add_gradients(grad, image, sums, wanted, units, rows, tap, sizes, zero_edge, tiling)
