# mypy: allow-untyped-decorators
"""The convolution's kernels. Samples go straight into the matrix product, never to memory.

The image, the weight and the output's gradient are channels-last. Offset, mask and output are not.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deform_compat.cuda.kernels import sampling
from deform_compat.cuda.kernels.gradients import add_atomically, add_gradients
from deform_compat.cuda.kernels.sampling import Rows, Sizes, Tap, load_float, tile_rows

# Slices of a larger tensor are aligned at some image sizes and not at others.
_kernel = triton.jit(do_not_specialize_on_alignment=["offset", "mask", "bias"])


@triton.jit
def _read_tap(
    offset: tl.tensor, mask: tl.tensor, rows: Rows, number: tl.tensor, sizes: Sizes,
    tiling: tl.constexpr,
) -> Tap:  # fmt: skip
    area = sizes.out_height * sizes.out_width
    group = rows.batch_index.to(tl.int64) * tiling.offset_groups + rows.offset_group
    plane = (group * tiling.taps + number) * area
    mask_index = plane + (rows.pixel - rows.batch_index * area)
    y_index = mask_index + plane
    return Tap(
        rows.top + number // tiling.kernel_width * sizes.dilation_y,
        rows.left + number % tiling.kernel_width * sizes.dilation_x,
        load_float(offset + y_index, rows.active),
        load_float(offset + y_index + area, rows.active),
        rows.active.to(tl.float32) if mask is None else load_float(mask + mask_index, rows.active),
        y_index,
        y_index + area,
        mask_index,
    )


@triton.jit
def _samples(
    image: tl.tensor, rows: Rows, tap: Tap, sizes: Sizes, tiling: tl.constexpr
) -> tl.tensor:
    """[pixels, the block's channels], in the image's dtype."""
    zeros = tl.full(rows.channel.shape, 0, tl.float32)
    samples = sampling.add_samples(zeros, image, rows, tap, sizes, tiling)
    samples = samples.to(image.dtype.element_ty)
    return tl.reshape(samples, (tiling.tile_pixels, tiling.block_runs * tiling.run_channels))


@triton.jit
def _tile_outputs(bundle: tl.tensor, output_tile: tl.tensor, tiling: tl.constexpr) -> tl.tuple:
    """Output channels, and which of them exist."""
    in_tile = tl.arange(0, tiling.tile_outputs).to(tl.int64)
    in_bundle = output_tile * tiling.tile_outputs + in_tile
    outputs = bundle * tiling.bundle_outputs + in_bundle
    exists = (in_bundle < tiling.bundle_outputs) & (outputs < tiling.outputs)
    return outputs, exists | tiling.outputs_fit


@triton.jit
def _weight_tile(
    bundle: tl.tensor, output_tile: tl.tensor, block: tl.tensor, number: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Indices into the weight as [outputs, the block's channels], and which pairs are linked."""
    outputs, output_exists = _tile_outputs(bundle, output_tile, tiling)
    column = tl.arange(0, tiling.block_runs * tiling.run_channels)
    run = block * tiling.block_runs + column // tiling.run_channels
    channel, present = sampling.run_channels(bundle, run, column % tiling.run_channels, tiling)
    linked = output_exists[:, None] & present[None, :]
    if tiling.bundle_channels > tiling.group_channels:
        group = channel // tiling.group_channels
        linked &= (outputs // tiling.group_outputs)[:, None] == group[None, :]
        in_group = channel % tiling.group_channels
    else:
        in_group = channel - bundle * tiling.group_channels
    first = (outputs * tiling.taps + number) * tiling.group_channels
    return first[:, None] + in_group[None, :], linked


@triton.jit
def _grad_tile(
    grad_output: tl.tensor, tile: tl.tensor, bundle: tl.tensor, output_tile: tl.tensor,
    sizes: Sizes, tiling: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[pixels, outputs]."""
    pixel = tile * tiling.tile_pixels + tl.arange(0, tiling.tile_pixels)
    outputs, output_exists = _tile_outputs(bundle, output_tile, tiling)
    index = pixel.to(tl.int64)[:, None] * tiling.outputs + outputs[None, :]
    exists = (pixel < sizes.pixels)[:, None] & output_exists[None, :]
    return tl.load(grad_output + index, exists, other=0.0)


@triton.jit
def _rounded_to_tf32(values: tl.tensor) -> tl.tensor:
    """The tensor cores just drop the low 13 bits, which would shrink every product."""
    bits = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(values == values, bits.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def _add_product(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    if tiling.tf32:
        left, right = _rounded_to_tf32(left), _rounded_to_tf32(right)
    return tl.dot(left, right, total, input_precision="tf32" if tiling.tf32 else "ieee")


@triton.jit
def _add_weighted(
    total: tl.tensor, values: tl.tensor, weights: tl.tensor, linked: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    if tiling.bundle_channels > tiling.group_channels:
        # The zeros between a bundle's groups would carry NaN and infinity across, so such values
        # are taken out, and a second product finds the sums that they belong to.
        finite = tl.abs(values) < float("inf")
        spoilers = tl.dot(tl.where(finite, 0.0, 1.0).to(tl.float16), linked.to(tl.float16))
        total = tl.where(spoilers > 0, float("nan"), total)
        values = tl.where(finite, values, 0.0).to(values.dtype)
    return _add_product(total, values, weights, tiling)


@_kernel
def conv_forward(
    image: tl.tensor, offset: tl.tensor, mask: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    output: tl.tensor, parts: tl.tensor, packed_sizes: tl.tuple, tiling: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes a tile of outputs for a tile of pixels, or a part of that in float32."""
    sizes = sampling.unpack_sizes(packed_sizes)
    output_tile = tl.program_id(0) % tiling.output_tiles
    bundle = tl.program_id(0) // tiling.output_tiles % tiling.bundles
    tile = tl.program_id(0) // (tiling.output_tiles * tiling.bundles)

    total = tl.full((tiling.tile_pixels, tiling.tile_outputs), 0, tl.float32)
    part = tl.program_id(1)
    block = part // sizes.tap_parts
    while block < tiling.blocks:
        rows = tile_rows(tile, bundle, block, sizes, tiling)
        number = part % sizes.tap_parts
        while number < tiling.taps:  # innermost, since taps share cache lines
            index, linked = _weight_tile(bundle, output_tile, block, number, tiling)
            weights = tl.load(weight + index, linked, other=0.0)
            tap = _read_tap(offset, mask, rows, number, sizes, tiling)
            samples = _samples(image, rows, tap, sizes, tiling)
            total = _add_weighted(total, samples, tl.trans(weights), tl.trans(linked), tiling)
            number += sizes.tap_parts
        block += sizes.block_parts

    outputs, output_exists = _tile_outputs(bundle, output_tile, tiling)
    if bias is not None:
        # Not in the load's mask: Triton 3.9's interpreter makes integers of a scalar comparison.
        total += tl.where(part == 0, load_float(bias + outputs, output_exists), 0.0)[None, :]
    area = sizes.out_height * sizes.out_width
    pixel = tile * tiling.tile_pixels + tl.arange(0, tiling.tile_pixels)
    if tl.num_programs(1) == 1:
        # Transposed, so that neighbouring threads write neighbouring pixels.
        first = (pixel // area).to(tl.int64) * tiling.outputs * area + pixel % area
        tl.store(
            output + outputs[:, None] * area + first[None, :],
            tl.trans(total.to(output.dtype.element_ty)),
            output_exists[:, None] & (pixel < sizes.pixels)[None, :],
        )
    else:
        index = (part * sizes.pixels + pixel)[:, None] * tiling.outputs + outputs[None, :]
        tl.store(parts + index, total, (pixel < sizes.pixels)[:, None] & output_exists[None, :])


@_kernel
def conv_backward(
    grad_output: tl.tensor, image: tl.tensor, offset: tl.tensor, mask: tl.tensor, weight: tl.tensor,
    sums: tl.tuple, wanted: tl.tuple, packed_sizes: tl.tuple, zero_edge: tl.constexpr,
    tiling: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of image, offset and mask. A program takes a block for a tile of pixels."""
    sizes = sampling.unpack_sizes(packed_sizes)
    block = tl.program_id(0) % tiling.blocks
    bundle = tl.program_id(0) // tiling.blocks % tiling.bundles
    tile = tl.program_id(0) // (tiling.blocks * tiling.bundles)

    rows = tile_rows(tile, bundle, block, sizes, tiling)
    number = tl.program_id(1)
    while number < tiling.taps:
        tap = _read_tap(offset, mask, rows, number, sizes, tiling)
        total = tl.full(
            (tiling.tile_pixels, tiling.block_runs * tiling.run_channels), 0, tl.float32
        )
        for output_tile in range(tiling.output_tiles):
            index, linked = _weight_tile(bundle, output_tile, block, number, tiling)
            weights = tl.load(weight + index, linked, other=0.0)
            grads = _grad_tile(grad_output, tile, bundle, output_tile, sizes, tiling)
            total = _add_weighted(total, grads, weights, linked, tiling)
        grad = tl.reshape(total, rows.channel.shape)
        add_gradients(grad, image, sums, wanted, (1.0, 1.0), rows, tap, sizes, zero_edge, tiling)
        number += sizes.tap_parts


@_kernel
def conv_weight_gradient(
    grad_output: tl.tensor, image: tl.tensor, offset: tl.tensor, mask: tl.tensor,
    grad_weight: tl.tensor, packed_sizes: tl.tuple, tiling: tl.constexpr,
) -> None:  # fmt: skip
    """Several programs share a tile of the weight. They take the tiles of pixels in turn."""
    sizes = sampling.unpack_sizes(packed_sizes)
    number = tl.program_id(0) % tiling.taps
    output_tile = tl.program_id(0) // tiling.taps % tiling.output_tiles
    block = tl.program_id(0) // (tiling.taps * tiling.output_tiles) % tiling.blocks
    bundle = tl.program_id(0) // (tiling.taps * tiling.output_tiles * tiling.blocks)
    tile = tl.program_id(1)

    total = tl.full((tiling.tile_outputs, tiling.block_runs * tiling.run_channels), 0, tl.float32)
    while tile * tiling.tile_pixels < sizes.pixels:
        grads = _grad_tile(grad_output, tile, bundle, output_tile, sizes, tiling)
        rows = tile_rows(tile, bundle, block, sizes, tiling)
        tap = _read_tap(offset, mask, rows, number, sizes, tiling)
        samples = _samples(image, rows, tap, sizes, tiling)
        total = _add_product(total, tl.trans(grads), samples, tiling)
        tile += tl.num_programs(1)
    index, linked = _weight_tile(bundle, output_tile, block, number, tiling)
    if tiling.repeatable:  # each has a copy of its own
        index += (
            tl.program_id(1).to(tl.int64) * tiling.outputs * tiling.taps * tiling.group_channels
        )
    add_atomically(grad_weight, index, total, linked, tiling)
