"""How a convolution is shared out among launches and programs. Each plan is made once."""

from __future__ import annotations

import math
from typing import NamedTuple

from deform_compat.core.arguments import Sizes
from deform_compat.core.cutting import ceil_div, even_slices
from deform_compat.cuda.launch import Launch
from deform_compat.cuda.tiling import (
    NO_SUMMATION,
    Arithmetic,
    Specialization,
    Summation,
    conv_tiling,
)
from deform_compat.cuda.window import call_sizes, pixel_tiles
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.plans import by_shapes

# The backward takes as many images at once as fit this. Each slice costs about ten launches.
_SCRATCH_BYTES = 256 * 2**20
_FLOAT32_BYTES = 4
# These fill a large GPU several times. More would only add to the weight's gradient more often.
_WEIGHT_GRADIENT_PROGRAMS = 1024
# So many programs fill a GPU: there are two for each multiprocessor of an H100.
_FULL_GPU = 264
# A forward with so many tiles takes less time whole than with its parts to sum.
_ENOUGH_TILES = 66
# A loop of so many steps takes less time than the launches that would sum its parts.
_SHORT_LOOP = 16


class ForwardPlan(NamedTuple):
    launch: Launch
    partial_sums_shape: Sizes | None  # [parts, N, Ho, Wo, O], if the call is cut into parts.


class WeightPlan(NamedTuple):
    launch: Launch
    gradient_shape: Sizes  # [O, kh, kw, C / groups], after an axis of copies in deterministic mode.


def specialization_of(
    call: ConvCall, arithmetic: Arithmetic, summation: Summation = NO_SUMMATION
) -> Specialization:
    return Specialization(
        channels=call.input.shape[1],
        outputs=call.weight.shape[0],
        kernel=call.window.kernel,
        taps=call.taps,
        groups=call.groups,
        offset_groups=call.offset_groups,
        arithmetic=arithmetic,
        summation=summation,
    )


@by_shapes
def forward_plan(call: ConvCall, arithmetic: Arithmetic) -> ForwardPlan:
    """A call with too few tiles for half a GPU is cut over its taps, and then over its blocks."""
    from deform_compat.cuda.kernels.conv import conv_forward  # This imports Triton.

    tiling = conv_tiling("conv_forward", specialization_of(call, arithmetic))
    tiles = pixel_tiles(call, tiling) * tiling.bundles * tiling.output_tiles
    if tiling.taps * tiling.blocks <= _SHORT_LOOP or tiles >= _ENOUGH_TILES:
        tap_parts = block_parts = 1
    else:
        tap_parts = _parts_that_fill_gpu(tiles, steps=tiling.taps)
        block_parts = _parts_that_fill_gpu(tiles * tap_parts, steps=tiling.blocks)
    parts = tap_parts * block_parts
    sizes = call_sizes(call, tap_parts, block_parts).packed()
    launch = Launch(conv_forward, (tiles, parts), numbers=(sizes,), constants=(), tiling=tiling)
    if parts == 1:
        return ForwardPlan(launch, partial_sums_shape=None)
    images, outputs, *output_size = call.output_shape
    return ForwardPlan(launch, (parts, images, *output_size, outputs))


@by_shapes
def backward_launch(call: ConvCall, arithmetic: Arithmetic, summation: Summation) -> Launch:
    """For the gradients of the input, the offset and the mask."""
    from deform_compat.cuda.kernels.conv import conv_backward

    tiling = conv_tiling("conv_backward", specialization_of(call, arithmetic, summation))
    tiles = pixel_tiles(call, tiling) * tiling.bundles * tiling.blocks
    tap_parts = _parts_that_fill_gpu(tiles, steps=tiling.taps)
    return Launch(
        conv_backward,
        grid=(tiles, tap_parts),
        numbers=(call_sizes(call, tap_parts).packed(),),
        constants=(call.zero_edge,),
        tiling=tiling,
    )


@by_shapes
def weight_plan(call: ConvCall, arithmetic: Arithmetic, summation: Summation) -> WeightPlan:
    from deform_compat.cuda.kernels.conv import conv_weight_gradient

    tiling = conv_tiling("conv_weight_gradient", specialization_of(call, arithmetic, summation))
    weight_tiles = tiling.taps * tiling.output_tiles * tiling.blocks * tiling.bundles
    enough_per_tile = ceil_div(_WEIGHT_GRADIENT_PROGRAMS, weight_tiles)
    programs_per_tile = min(enough_per_tile, pixel_tiles(call, tiling))
    launch = Launch(
        conv_weight_gradient,
        grid=(weight_tiles, programs_per_tile),
        numbers=(call_sizes(call).packed(),),
        constants=(),
        tiling=tiling,
    )
    outputs, group_channels, *kernel = call.weight.shape
    shape = (outputs, *kernel, group_channels)
    return WeightPlan(launch, (programs_per_tile, *shape) if tiling.repeatable else shape)


@by_shapes
def batch_slices(call: ConvCall) -> list[slice]:
    """The images that the backward takes at once."""
    batch = call.input.shape[0]
    image_values = call.input.numel() // batch
    output_values = math.prod(call.output_shape[1:])
    # An image needs channels-last copies of itself and of the output's gradient, and float32 sums.
    copy_bytes = (image_values + output_values) * call.input.element_size()
    bytes_per_image = copy_bytes + image_values * _FLOAT32_BYTES
    images = max(_SCRATCH_BYTES // bytes_per_image, 1)
    if len(call.window.kernel) == 3:
        # A slice also has its own gradient of the offsets. A volume's offsets often outweigh its
        # channels so far that this costs more than slicing saves.
        bytes_in_a_slice = bytes_per_image + call.offset.nbytes // batch
        if images * bytes_in_a_slice >= batch * bytes_per_image:
            images = batch
    return even_slices(batch, images)


def _parts_that_fill_gpu(programs: int, steps: int) -> int:
    """Into how many even parts to cut a loop that so many programs run, so that the GPU is full."""
    parts_needed = ceil_div(_FULL_GPU, programs)
    steps_per_part = max(steps // parts_needed, 1)
    return ceil_div(steps, steps_per_part)
