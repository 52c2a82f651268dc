"""How each kernel cuts a layer into tiles. The image's size plays no part.

Channels are cut up in four steps:

- A *bundle* is one weight group, or several thin ones that share a block-diagonal product.
- A *segment* is a stretch of a bundle's channels that lies within one offset group.
- A *run* is a power-of-two piece of a segment, read from one position with vector loads.
- A *block* is the runs that a program handles at once: one, or several if they are short.

For example, a backward on tensor cores cuts 48 channels in two offset groups like this. Its runs
have 16 channels, so the second run of each segment ends in padding::

    bundle    | 0 .................................... 47           |
    segments  | 0 ......... 23           | 24 ........ 47           |
    runs      | 0 ... 15 | 16 .. 23, pad | 24 .. 39 | 40 .. 47, pad |
    blocks    | first                    | second                   |

"Outputs" are output channels.
"""

import functools
import math
from typing import Literal, NamedTuple

from deform_compat.core.arguments import Sizes
from deform_compat.core.cutting import ceil_div
from deform_compat.operators.calls import joined_by_x

# How a matrix product multiplies: in the input's half type, in TF32, or in full float32.
Arithmetic = Literal["half", "tf32", "ieee"]

_SHORTEST_PRODUCT = 16  # Triton's matrix product needs this much on every side.
_MOST_BUNDLE_CHANNELS = 32  # Weight groups join a bundle while it stays within these two.
_MOST_BUNDLE_OUTPUTS = 64
_MOST_BLOCK_RUNS = 8
_VECTOR_CHANNELS = 4  # Vector loads need groups whose channels are a multiple of this.
_MOST_SCALAR_CHANNELS = 32  # Without vector loads, each value needs registers for its address.
_SMALL_TILE_SIDE = 32  # In pixels or in channels.
_FEW_OUTPUTS = 64
_FEWEST_TRANSPOSED_OUTPUTS = 64  # An H100's matrix instruction takes so many rows.
_POSITION_COST = 8  # A run's position counts for so many values, since it takes registers too.


class Summation(NamedTuple):
    """How a backward kernel adds up its gradients."""

    repeatable: bool  # It must give the same bits each time.
    vector_atomics: bool  # The GPU can add several neighbouring floats in one atomic.


NO_SUMMATION = Summation(repeatable=False, vector_atomics=False)  # This is for a forward.


class Specialization(NamedTuple):
    """What a call has in common with all calls that run the same compiled kernels."""

    channels: int
    outputs: int
    kernel: Sizes
    taps: int
    groups: int
    offset_groups: int
    arithmetic: Arithmetic
    summation: Summation

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.outputs // self.groups

    @property
    def offset_group_channels(self) -> int:
        return self.channels // self.offset_groups

    def __str__(self) -> str:
        return (
            f"{joined_by_x(self.kernel)} kernels with {self.channels} to {self.outputs} "
            f"channels (groups {self.groups}, offset groups {self.offset_groups})"
        )


class Limits(NamedTuple):
    """The largest tile, and the warps that it takes."""

    pixels: int
    channels: int  # In a block.
    run_channels: int
    outputs: int
    warps: int


# These were chosen by their times on an H100, among those whose registers and shared memory fit
# older GPUs too. tests/cuda/offline.py prints those, and `benchmarks/gpu.py --sweep` times others.
LIMITS: dict[str, dict[Arithmetic, Limits]] = {
    "conv_forward": {
        "half": Limits(pixels=64, channels=64, run_channels=64, outputs=256, warps=16),
        "tf32": Limits(pixels=64, channels=32, run_channels=32, outputs=128, warps=8),
        "ieee": Limits(pixels=64, channels=16, run_channels=16, outputs=128, warps=8),
    },
    # Each tile reads its weights and the output's gradient anew, so larger tiles read less.
    # Without tensor cores, more pixels than channels would meet more bank conflicts.
    "conv_backward": {
        "half": Limits(pixels=128, channels=32, run_channels=16, outputs=64, warps=8),
        "tf32": Limits(pixels=128, channels=32, run_channels=16, outputs=32, warps=8),
        "ieee": Limits(pixels=64, channels=64, run_channels=16, outputs=16, warps=8),
    },
    "conv_weight_gradient": {
        "half": Limits(pixels=64, channels=64, run_channels=64, outputs=256, warps=8),
        "tf32": Limits(pixels=32, channels=64, run_channels=64, outputs=128, warps=8),
        "ieee": Limits(pixels=16, channels=64, run_channels=64, outputs=128, warps=8),
    },
    # The aggregation and attention use one warp, which needs no barrier. A thread has eight values.
    "gather": {"ieee": Limits(pixels=2, channels=128, run_channels=128, outputs=1, warps=1)},
    "copy": {"ieee": Limits(pixels=64, channels=64, run_channels=64, outputs=1, warps=4)},
}


class Tiling(NamedTuple):
    """A kernel's compile-time constants. A name like ``run_channels`` means channels in a run."""

    channels: int
    outputs: int
    rank: int  # It is 3 for a volume, and otherwise 2.
    kernel_height: int
    kernel_width: int
    taps: int
    offset_groups: int
    group_channels: int
    group_outputs: int
    bundles: int
    bundle_channels: int
    bundle_outputs: int
    segment_channels: int
    segment_runs: int
    run_channels: int
    block_runs: int
    blocks: int  # In a bundle.
    tile_pixels: int
    tile_outputs: int
    output_tiles: int  # In a bundle.
    run_is_offset_group: bool  # Then one program has an offset's whole gradient.
    repeatable: bool
    vector_atomics: bool
    copies: int  # A repeatable gradient of the offsets has one for each run of an offset group.
    channels_fit: bool  # No block has padding, so the compiler can drop the tests for it.
    outputs_fit: bool  # No tile of outputs has padding.
    tf32: bool
    weight_has_outputs_last: bool  # Otherwise it is channels-last.
    product_is_transposed: bool  # The forward sums [outputs, pixels], and not [pixels, outputs].
    warps: int


@functools.cache
def conv_tiling(kernel: str, layer: Specialization) -> Tiling:
    """``kernel`` is a key of ``LIMITS``."""
    limits = LIMITS[kernel][layer.arithmetic]
    if not _has_vector_loads(layer):
        limits = limits._replace(
            channels=min(limits.channels, _MOST_SCALAR_CHANNELS),
            run_channels=min(limits.run_channels, _MOST_SCALAR_CHANNELS),
        )
    if kernel == "conv_forward":
        return _forward_tiling(layer, limits)
    if kernel == "conv_backward":
        return _backward_tiling(layer, limits)
    return _product_tiling(layer, limits)


@functools.cache
def gather_tiling(layer: Specialization) -> Tiling:
    """For the aggregation and attention. A tile with fewer channels gets more pixels."""
    limits = LIMITS["gather"][layer.arithmetic]
    tiling = _cut(layer, limits, bundle_groups=1, shortest_side=1)
    values_per_tile = limits.pixels * limits.channels
    values_per_pixel = tiling.block_runs * max(tiling.run_channels, _POSITION_COST)
    return tiling._replace(tile_pixels=max(values_per_tile // values_per_pixel, 1))


def copy_tiling(channels: int) -> Tiling:
    """A copy between layouts is tiled as a layer with one tap and one group. A block is one run."""
    layer = Specialization(
        channels=channels,
        outputs=channels,
        kernel=(1, 1),
        taps=1,
        groups=1,
        offset_groups=1,
        arithmetic="ieee",
        summation=NO_SUMMATION,
    )
    return _cut(layer, LIMITS["copy"]["ieee"], bundle_groups=1, shortest_side=1)


def _has_vector_loads(layer: Specialization) -> bool:
    return (
        layer.offset_group_channels % _VECTOR_CHANNELS == 0
        and layer.group_channels % _VECTOR_CHANNELS == 0
    )


def _bundle_groups(layer: Specialization) -> int:
    """How many weight groups go in one bundle."""
    fit_by_channels = _MOST_BUNDLE_CHANNELS // layer.group_channels
    fit_by_outputs = _MOST_BUNDLE_OUTPUTS // layer.group_outputs
    return max(min(fit_by_channels, fit_by_outputs, layer.groups), 1)


def _conv_warps(tiling: Tiling, limits: Limits) -> int:
    """A tile that is smaller than the limits allow has work for fewer warps."""
    has_narrow_blocks = tiling.block_runs * tiling.run_channels <= limits.channels // 2
    if has_narrow_blocks and tiling.tile_outputs <= 64:
        useful_warps = 4
    elif tiling.tile_outputs <= 128:
        useful_warps = 8
    else:
        useful_warps = 32
    return min(limits.warps, useful_warps)


def _product_tiling(layer: Specialization, limits: Limits) -> Tiling:
    tiling = _cut(layer, limits, _bundle_groups(layer), shortest_side=_SHORTEST_PRODUCT)
    return tiling._replace(warps=_conv_warps(tiling, limits))


def _forward_tiling(layer: Specialization, limits: Limits) -> Tiling:
    if _has_vector_loads(layer) and layer.group_outputs <= _FEW_OUTPUTS:
        # So few outputs have work for only four warps, which do best with half a block.
        channels = max(limits.channels // 2, _SHORTEST_PRODUCT)
        limits = limits._replace(channels=channels, run_channels=channels, warps=4)
    tiling = _product_tiling(layer, limits)
    if layer.arithmetic == "ieee":
        # Without tensor cores, neighbouring threads read the weights of neighbouring outputs from
        # shared memory. In a channels-last tile, those all lie in the same few banks.
        return tiling._replace(weight_has_outputs_last=True)
    is_one_group = tiling.bundle_channels == tiling.group_channels
    has_enough_outputs = tiling.tile_outputs >= _FEWEST_TRANSPOSED_OUTPUTS
    if layer.arithmetic == "half" and is_one_group and has_enough_outputs:
        # Otherwise Triton moves the samples through shared memory and back into registers.
        return tiling._replace(product_is_transposed=True)
    return tiling


def _backward_tiling(layer: Specialization, limits: Limits) -> Tiling:
    """Each run of each pixel has a position in registers, so short runs get fewer pixels."""
    if layer.summation.repeatable:  # Its sums in 64-bit integers leave no room for a large tile.
        limits = limits._replace(pixels=_SMALL_TILE_SIDE, channels=_SMALL_TILE_SIDE)
    tiling = _product_tiling(layer, limits)
    most_positions = limits.pixels * limits.channels // limits.run_channels
    pixels = max(most_positions // tiling.block_runs, _SMALL_TILE_SIDE)
    return tiling._replace(tile_pixels=min(pixels, limits.pixels))


def _cut(layer: Specialization, limits: Limits, bundle_groups: int, shortest_side: int) -> Tiling:
    """A block and a tile of outputs are padded to at least ``shortest_side`` channels."""
    bundles = ceil_div(layer.groups, bundle_groups)
    bundle_channels = bundle_groups * layer.group_channels
    bundle_outputs = bundle_groups * layer.group_outputs

    if layer.offset_groups == 1:
        segment_channels = bundle_channels
    else:  # Every bundle and every offset group must begin at the start of a segment.
        segment_channels = math.gcd(bundle_channels, layer.offset_group_channels)
    run_channels = _power_of_two(segment_channels, lowest=1, highest=limits.run_channels)
    segment_runs = ceil_div(segment_channels, run_channels)
    bundle_runs = bundle_channels // segment_channels * segment_runs
    offset_group_runs = ceil_div(layer.offset_group_channels, segment_channels) * segment_runs

    block_runs = _power_of_two(
        bundle_runs,
        lowest=ceil_div(shortest_side, run_channels),
        highest=min(limits.channels // run_channels, _MOST_BLOCK_RUNS),
    )
    blocks = ceil_div(bundle_runs, block_runs)
    tile_outputs = _power_of_two(bundle_outputs, lowest=shortest_side, highest=limits.outputs)
    output_tiles = ceil_div(bundle_outputs, tile_outputs)

    kernel_height, kernel_width = layer.kernel[-2:]
    repeatable = layer.summation.repeatable
    return Tiling(
        channels=layer.channels,
        outputs=layer.outputs,
        rank=len(layer.kernel),
        kernel_height=kernel_height,
        kernel_width=kernel_width,
        taps=layer.taps,
        offset_groups=layer.offset_groups,
        group_channels=layer.group_channels,
        group_outputs=layer.group_outputs,
        bundles=bundles,
        bundle_channels=bundle_channels,
        bundle_outputs=bundle_outputs,
        segment_channels=segment_channels,
        segment_runs=segment_runs,
        run_channels=run_channels,
        block_runs=block_runs,
        blocks=blocks,
        tile_pixels=limits.pixels,
        tile_outputs=tile_outputs,
        output_tiles=output_tiles,
        run_is_offset_group=segment_channels == layer.offset_group_channels and segment_runs == 1,
        repeatable=repeatable,
        # Repeatable sums are integers, whose atomics take one value.
        vector_atomics=layer.summation.vector_atomics and not repeatable,
        copies=offset_group_runs if repeatable else 1,
        channels_fit=bundles * blocks * block_runs * run_channels == layer.channels,
        outputs_fit=bundles * output_tiles * tile_outputs == layer.outputs,
        tf32=layer.arithmetic == "tf32",
        weight_has_outputs_last=False,
        product_is_transposed=False,
        warps=limits.warps,
    )


def _power_of_two(needed: int, lowest: int, highest: int) -> int:
    """The smallest one that covers ``needed``, within the bounds. The lower bound wins."""
    covering = 1 << (needed - 1).bit_length()
    return max(min(covering, highest), lowest)
