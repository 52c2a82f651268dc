# mypy: allow-untyped-decorators
"""The convolution's kernels. Samples go straight into the matrix product, never to memory.

The image and the output's gradient are channels-last, and so is the weight unless the tiling says
otherwise. The offset, the mask and the output are channels-first. In names, "outputs" are output
channels, ``tile`` numbers a tile of pixels, and ``output_tile`` a tile of one bundle's outputs.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deform_compat.cuda.arguments import CallSizes, SumBuffers, WantedFlags
from deform_compat.cuda.kernels.gradients import add_atomically, add_gradients
from deform_compat.cuda.kernels.products import add_product, add_weighted
from deform_compat.cuda.kernels.rows import Rows, lane_channel, tile_rows, unpack_sizes
from deform_compat.cuda.kernels.sampling import Tap, VolumeTap, add_samples, load_float

# Slices of a larger tensor are aligned at some image sizes and not at others.
_kernel = triton.jit(do_not_specialize_on_alignment=["offset", "mask", "bias"])


@triton.jit
def _output_area(sizes: CallSizes, tiling: tl.constexpr) -> tl.tensor:
    """Gives the pixels of one image's output, through all the slices of a volume."""
    area = sizes.out_height * sizes.out_width
    if tiling.rank == 3:
        area *= sizes.out_depth
    return area


@triton.jit
def _read_tap(
    offset: tl.tensor,
    mask: tl.tensor,
    rows: Rows,
    tap_number: tl.tensor,
    sizes: CallSizes,
    tiling: tl.constexpr,
) -> Tap | VolumeTap:
    """The mask has one plane of pixels for each tap. The offset has one for each axis: z, y, x."""
    area = _output_area(sizes, tiling)
    group = rows.batch_index.to(tl.int64) * tiling.offset_groups + rows.offset_group
    plane_start = (group * tiling.taps + tap_number) * area
    pixel_in_plane = rows.pixel - rows.batch_index * area
    mask_index = plane_start + pixel_in_plane
    y_index = mask_index + plane_start
    kernel_row = tap_number // tiling.kernel_width
    if tiling.rank == 3:
        z_index = mask_index + 2 * plane_start  # Each earlier tap has three planes here, not one.
        y_index = z_index + area
        front = rows.front + kernel_row // tiling.kernel_height * sizes.dilation_z
        kernel_row %= tiling.kernel_height
        z = load_float(offset + z_index, rows.active)
    top = rows.top + kernel_row * sizes.dilation_y
    left = rows.left + tap_number % tiling.kernel_width * sizes.dilation_x
    y = load_float(offset + y_index, rows.active)
    x = load_float(offset + y_index + area, rows.active)
    if mask is None:
        mask_value = rows.active.to(tl.float32)
    else:
        mask_value = load_float(mask + mask_index, rows.active)
    x_index = y_index + area
    if tiling.rank == 3:
        return VolumeTap(
            top, left, y, x, mask_value, y_index, x_index, mask_index, front, z, z_index
        )
    else:
        return Tap(top, left, y, x, mask_value, y_index, x_index, mask_index)


@triton.jit
def _samples(
    image: tl.tensor, rows: Rows, tap: Tap | VolumeTap, sizes: CallSizes, tiling: tl.constexpr
) -> tl.tensor:
    """Gives the tap's samples as [pixels, the block's channels], in the image's dtype."""
    zeros = tl.full(rows.channel.shape, 0, tl.float32)
    samples = add_samples(zeros, image, rows, tap, sizes, tiling)
    samples = samples.to(image.dtype.element_ty)
    return tl.reshape(samples, (tiling.tile_pixels, tiling.block_runs * tiling.run_channels))


@triton.jit
def _tile_outputs(bundle: tl.tensor, output_tile: tl.tensor, tiling: tl.constexpr) -> tl.tuple:
    """Gives a tile's output channels, and which of them exist."""
    in_tile = tl.arange(0, tiling.tile_outputs).to(tl.int64)
    in_bundle = output_tile * tiling.tile_outputs + in_tile
    outputs = bundle * tiling.bundle_outputs + in_bundle
    exists = (in_bundle < tiling.bundle_outputs) & (outputs < tiling.outputs)
    # Where no tile has padding, this constant lets the compiler drop the tests above.
    return outputs, exists | tiling.outputs_fit


@triton.jit
def _weight_tile(
    bundle: tl.tensor,
    output_tile: tl.tensor,
    block: tl.tensor,
    tap_number: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tuple:
    """Gives indices into the weight as [outputs, the block's channels], and which are linked.

    An output and a channel are linked if both exist and they are in the same weight group.
    """
    outputs, output_exists = _tile_outputs(bundle, output_tile, tiling)
    column = tl.arange(0, tiling.block_runs * tiling.run_channels)
    run = block * tiling.block_runs + column // tiling.run_channels
    lane = column % tiling.run_channels
    channel, present = lane_channel(bundle, run, lane, tiling)
    linked = output_exists[:, None] & present[None, :]
    if tiling.bundle_channels > tiling.group_channels:  # The bundle has several groups.
        channel_group = channel // tiling.group_channels
        output_group = outputs // tiling.group_outputs
        linked &= output_group[:, None] == channel_group[None, :]
        channel_in_group = channel % tiling.group_channels
    else:
        channel_in_group = channel - bundle * tiling.group_channels
    if tiling.weight_has_outputs_last:
        place_in_filter = tap_number.to(tl.int64) * tiling.group_channels + channel_in_group
        index = outputs[:, None] + (place_in_filter * tiling.outputs)[None, :]
    else:
        tap_start = (outputs * tiling.taps + tap_number) * tiling.group_channels
        index = tap_start[:, None] + channel_in_group[None, :]
    return index, linked


@triton.jit
def _grad_tile(
    grad_output: tl.tensor,
    tile: tl.tensor,
    bundle: tl.tensor,
    output_tile: tl.tensor,
    sizes: CallSizes,
    tiling: tl.constexpr,
) -> tl.tensor:
    """Loads a tile of the output's gradient as [pixels, outputs]."""
    pixel = tile * tiling.tile_pixels + tl.arange(0, tiling.tile_pixels)
    outputs, output_exists = _tile_outputs(bundle, output_tile, tiling)
    index = pixel.to(tl.int64)[:, None] * tiling.outputs + outputs[None, :]
    exists = (pixel < sizes.pixels)[:, None] & output_exists[None, :]
    return tl.load(grad_output + index, exists, other=0.0)


@_kernel
def conv_forward(
    image: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    partial_sums: tl.tensor,
    packed_sizes: tl.tuple,
    tiling: tl.constexpr,
) -> None:
    """A program computes one tile of outputs for one tile of pixels.

    In a small call, the programs along the grid's second axis share that work. Each takes a part
    of the taps and blocks, and writes its float32 sum to ``partial_sums`` for the host to add up.
    """
    sizes = unpack_sizes(packed_sizes)
    output_tile = tl.program_id(0) % tiling.output_tiles
    bundle = tl.program_id(0) // tiling.output_tiles % tiling.bundles
    tile = tl.program_id(0) // (tiling.output_tiles * tiling.bundles)

    total = tl.full((tiling.tile_pixels, tiling.tile_outputs), 0, tl.float32)
    if tiling.product_is_transposed:
        total = tl.trans(total)
    part = tl.program_id(1)
    block = part // sizes.tap_parts
    while block < tiling.blocks:
        rows = tile_rows(tile, bundle, block, sizes, tiling)
        first_tap = part % sizes.tap_parts
        tap = _read_tap(offset, mask, rows, first_tap, sizes, tiling)
        # The taps are innermost, since they share cache lines. A `while` would move `tap` through
        # shared memory, and the interpreter of Triton 3.6 takes only constants in a `range`.
        for step in range(tiling.taps):
            tap_number = first_tap + step * sizes.tap_parts
            if tap_number < tiling.taps:
                # Each tap is read a step early, so that its samples need not wait for it.
                next_number = tl.minimum(tap_number + sizes.tap_parts, tiling.taps - 1)
                next_tap = _read_tap(offset, mask, rows, next_number, sizes, tiling)
                weight_index, linked = _weight_tile(bundle, output_tile, block, tap_number, tiling)
                weights = tl.load(weight + weight_index, linked, other=0.0)
                samples = _samples(image, rows, tap, sizes, tiling)
                if tiling.product_is_transposed:
                    total = add_product(total, weights, tl.trans(samples), tiling)
                else:
                    total = add_weighted(
                        total, samples, tl.trans(weights), tl.trans(linked), tiling
                    )
                tap = next_tap
        block += sizes.block_parts
    if tiling.product_is_transposed:
        total = tl.trans(total)

    outputs, output_exists = _tile_outputs(bundle, output_tile, tiling)
    if bias is not None:
        # Only the first part adds the bias. The test stays out of the load's mask, because
        # Triton 3.9's interpreter makes integers of a scalar comparison.
        is_first_part = part == 0
        biases = load_float(bias + outputs, output_exists)
        total += tl.where(is_first_part, biases, 0.0)[None, :]
    area = _output_area(sizes, tiling)
    pixel = tile * tiling.tile_pixels + tl.arange(0, tiling.tile_pixels)
    exists = (pixel < sizes.pixels)[:, None] & output_exists[None, :]
    if tl.num_programs(1) == 1:
        batch_index = (pixel // area).to(tl.int64)
        in_first_plane = batch_index * tiling.outputs * area + pixel % area
        # Without this hint, some releases of Triton give neighbouring threads different planes.
        # It is untrue where an image ends, which is harmless: with no alignment, stores are single.
        in_first_plane = tl.max_contiguous(tl.multiple_of(in_first_plane, 1), 2)
        in_output = in_first_plane[:, None] + outputs[None, :] * area
        tl.store(output + in_output, total.to(output.dtype.element_ty), exists)
    else:
        index = (part * sizes.pixels + pixel)[:, None] * tiling.outputs + outputs[None, :]
        tl.store(partial_sums + index, total, exists)


@_kernel
def conv_backward(
    grad_output: tl.tensor,
    image: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    sum_buffers: tl.tuple,
    wanted_flags: tl.tuple,
    packed_sizes: tl.tuple,
    zero_edge: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """Adds up the gradients of the image, the offset and the mask.

    A program takes one block for one tile of pixels. The grid's second axis shares out the taps.
    """
    sums = SumBuffers(*sum_buffers)
    wanted = WantedFlags(*wanted_flags)
    sizes = unpack_sizes(packed_sizes)
    block = tl.program_id(0) % tiling.blocks
    bundle = tl.program_id(0) // tiling.blocks % tiling.bundles
    tile = tl.program_id(0) // (tiling.blocks * tiling.bundles)

    block_channels: tl.constexpr = tiling.block_runs * tiling.run_channels
    rows = tile_rows(tile, bundle, block, sizes, tiling)
    if tiling.output_tiles == 1:  # Then one tile of gradients serves every tap.
        grads = _grad_tile(grad_output, tile, bundle, 0, sizes, tiling)
    tap_number = tl.program_id(1)
    while tap_number < tiling.taps:
        tap = _read_tap(offset, mask, rows, tap_number, sizes, tiling)
        total = tl.full((tiling.tile_pixels, block_channels), 0, tl.float32)
        for output_tile in range(tiling.output_tiles):
            weight_index, linked = _weight_tile(bundle, output_tile, block, tap_number, tiling)
            weights = tl.load(weight + weight_index, linked, other=0.0)
            if tiling.output_tiles > 1:
                grads = _grad_tile(grad_output, tile, bundle, output_tile, sizes, tiling)
            total = add_weighted(total, grads, weights, linked, tiling)
        grad_samples = tl.reshape(total, rows.channel.shape)
        add_gradients(
            grad_samples,
            image,
            sums,
            wanted,
            rows,
            tap,
            sizes,
            scale_y=1.0,
            scale_x=1.0,
            zero_edge=zero_edge,
            tiling=tiling,
        )
        tap_number += sizes.tap_parts


@_kernel
def conv_weight_gradient(
    grad_output: tl.tensor,
    image: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    grad_weight: tl.tensor,
    packed_sizes: tl.tuple,
    tiling: tl.constexpr,
) -> None:
    """A program adds to one tile of the weight's gradient: one tap, block and tile of outputs.

    The programs along the grid's second axis share that tile, and take the tiles of pixels in turn.
    """
    sizes = unpack_sizes(packed_sizes)
    tap_number = tl.program_id(0) % tiling.taps
    output_tile = tl.program_id(0) // tiling.taps % tiling.output_tiles
    block = tl.program_id(0) // (tiling.taps * tiling.output_tiles) % tiling.blocks
    bundle = tl.program_id(0) // (tiling.taps * tiling.output_tiles * tiling.blocks)
    tile = tl.program_id(1)

    total = tl.full((tiling.tile_outputs, tiling.block_runs * tiling.run_channels), 0, tl.float32)
    while tile * tiling.tile_pixels < sizes.pixels:
        grads = _grad_tile(grad_output, tile, bundle, output_tile, sizes, tiling)
        rows = tile_rows(tile, bundle, block, sizes, tiling)
        tap = _read_tap(offset, mask, rows, tap_number, sizes, tiling)
        samples = _samples(image, rows, tap, sizes, tiling)
        total = add_product(total, tl.trans(grads), samples, tiling)
        tile += tl.num_programs(1)
    weight_index, linked = _weight_tile(bundle, output_tile, block, tap_number, tiling)
    if tiling.repeatable:  # Each program that shares the tile has its own copy of the gradient.
        copy = tl.program_id(1).to(tl.int64)
        weight_index += copy * tiling.outputs * tiling.taps * tiling.group_channels
    add_atomically(grad_weight, weight_index, total, linked, tiling)
