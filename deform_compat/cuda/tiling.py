"""How each kernel cuts a layer into tiles. The image's size plays no part.

Channels are cut up in four steps:

- A *bundle* is one weight group, or several thin ones that share a block-diagonal product.
- A *segment* is a stretch of a bundle's channels that lies within one offset group.
- A *run* is a power-of-two piece of a segment, read from one position with vector loads.
- A *block* is the runs that a program handles at once: one, or several if they are short.
"""

import functools
import math
from typing import NamedTuple

from deform_compat.core.arguments import Sizes
from deform_compat.core.cutting import ceil_div

_SHORTEST_PRODUCT = 16  # Triton's matrix product needs this much on every side
_BUNDLE_CHANNELS, _BUNDLE_OUTPUTS = 32, 64


class Specialization(NamedTuple):
    """What a call has in common with all calls that run the same compiled kernels."""

    channels: int
    outputs: int
    kernel: Sizes
    taps: int
    groups: int
    offset_groups: int
    arithmetic: str  # "half", "tf32" or "ieee"
    repeatable: bool = False  # its backward must give the same bits each time
    vector_atomics: bool = False

    def __str__(self) -> str:
        return (
            f"{self.kernel[0]}x{self.kernel[1]} kernels with {self.channels} to {self.outputs} "
            f"channels (groups {self.groups}, offset groups {self.offset_groups})"
        )


class Limits(NamedTuple):
    """The largest tile, and the warps that it takes."""

    pixels: int
    channels: int
    run_channels: int
    outputs: int
    warps: int


# Chosen from the compiler's spills and shared memory, which tests/cuda/offline.py prints.
# `benchmarks/gpu.py --sweep` times others.
LIMITS = {
    "conv_forward": {
        "half": Limits(64, 64, 64, 256, 16),
        "tf32": Limits(64, 32, 32, 128, 8),
        "ieee": Limits(64, 16, 16, 128, 8),
    },
    # Two runs to a block, and four values for each thread: the fewest changes of layout.
    "conv_backward": {
        "half": Limits(32, 32, 16, 64, 8),
        "tf32": Limits(32, 32, 16, 32, 8),
        "ieee": Limits(32, 32, 16, 16, 8),
    },
    "conv_weight_gradient": {
        "half": Limits(64, 64, 64, 128, 8),
        "tf32": Limits(32, 64, 64, 128, 8),
        "ieee": Limits(16, 64, 64, 128, 8),
    },
    # With one warp there is no barrier. It has eight values for each thread.
    "gather": {"ieee": Limits(2, 128, 128, 1, 1)},
}


class Tiling(NamedTuple):
    """A kernel's compile-time constants."""

    channels: int
    outputs: int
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
    blocks: int  # in a bundle
    tile_pixels: int
    tile_outputs: int
    output_tiles: int  # in a bundle
    run_is_offset_group: bool  # then one program has an offset's whole gradient
    repeatable: bool
    vector_atomics: bool
    copies: int  # of a repeatable offset gradient: one for each run of an offset group
    channels_fit: bool  # no lane of any block is padding, so the compiler drops those tests
    outputs_fit: bool
    tf32: bool
    warps: int


@functools.cache
def conv_tiling(kernel: str, layer: Specialization) -> Tiling:
    limits = LIMITS[kernel][layer.arithmetic]
    if layer.channels // layer.offset_groups % 4 or layer.channels // layer.groups % 4:
        # With no vector loads, each value needs an address of its own.
        channels, in_run = min(limits.channels, 32), min(limits.run_channels, 32)
        limits = limits._replace(channels=channels, run_channels=in_run)
    channels, outputs = layer.channels // layer.groups, layer.outputs // layer.groups
    fit = min(_BUNDLE_CHANNELS // channels, _BUNDLE_OUTPUTS // outputs)
    tiling = _cut(layer, max(min(fit, layer.groups), 1), limits, _SHORTEST_PRODUCT)
    small = tiling.block_runs * tiling.run_channels <= limits.channels // 2
    most = 4 if small and tiling.tile_outputs <= 64 else 8 if tiling.tile_outputs <= 128 else 32
    return tiling._replace(warps=min(limits.warps, most))


@functools.cache
def gather_tiling(layer: Specialization) -> Tiling:
    limits = LIMITS["gather"][layer.arithmetic]
    tiling = _cut(layer, 1, limits, 1)
    # Short runs mean many positions for each value, and positions take registers too.
    cost = tiling.block_runs * max(tiling.run_channels, 8)
    return tiling._replace(tile_pixels=max(limits.pixels * limits.channels // cost, 1))


def _cut(layer: Specialization, bundle_groups: int, limits: Limits, shortest: int) -> Tiling:
    group_channels, group_outputs = layer.channels // layer.groups, layer.outputs // layer.groups
    bundle_channels, bundle_outputs = bundle_groups * group_channels, bundle_groups * group_outputs
    depth = layer.channels // layer.offset_groups
    segment = bundle_channels if layer.offset_groups == 1 else math.gcd(bundle_channels, depth)
    run = _power_of_two(segment, 1, limits.run_channels)
    segment_runs = ceil_div(segment, run)
    bundle_runs = bundle_channels // segment * segment_runs
    block_runs = _power_of_two(bundle_runs, ceil_div(shortest, run), min(limits.channels // run, 8))
    tile_outputs = _power_of_two(bundle_outputs, shortest, limits.outputs)
    bundles, blocks = ceil_div(layer.groups, bundle_groups), ceil_div(bundle_runs, block_runs)
    output_tiles = ceil_div(bundle_outputs, tile_outputs)
    return Tiling(
        channels=layer.channels,
        outputs=layer.outputs,
        kernel_height=layer.kernel[0],
        kernel_width=layer.kernel[1],
        taps=layer.taps,
        offset_groups=layer.offset_groups,
        group_channels=group_channels,
        group_outputs=group_outputs,
        bundles=bundles,
        bundle_channels=bundle_channels,
        bundle_outputs=bundle_outputs,
        segment_channels=segment,
        segment_runs=segment_runs,
        run_channels=run,
        block_runs=block_runs,
        blocks=blocks,
        tile_pixels=limits.pixels,
        tile_outputs=tile_outputs,
        output_tiles=output_tiles,
        run_is_offset_group=segment == depth and segment_runs == 1,
        vector_atomics=layer.vector_atomics and not layer.repeatable,
        repeatable=layer.repeatable,
        copies=ceil_div(depth, segment) * segment_runs if layer.repeatable else 1,
        channels_fit=bundles * blocks * block_runs * run == layer.channels,
        outputs_fit=bundles * output_tiles * tile_outputs == layer.outputs,
        tf32=layer.arithmetic == "tf32",
        warps=limits.warps,
    )


def _power_of_two(needed: int, lowest: int, highest: int) -> int:
    """The smallest that covers ``needed``, within the bounds. The lower bound wins."""
    return max(min(1 << (needed - 1).bit_length(), highest), lowest)
