"""What the convolution and the aggregation share, as the operators with a sliding window."""

import math
from typing import TypeVar

from deform_compat.core.cutting import ceil_div
from deform_compat.cuda.arguments import CallSizes
from deform_compat.cuda.backend import TritonBackend
from deform_compat.cuda.tiling import Tiling
from deform_compat.operators.base import SampleOptions
from deform_compat.operators.window import WindowCall

WindowT = TypeVar("WindowT", bound=WindowCall)
_MOST_TAPS = 2**16  # With more, the probe would take minutes.


class TritonWindowBackend(TritonBackend[WindowT]):
    def reasons(self, call: WindowT) -> list[str]:
        if call.taps > _MOST_TAPS:
            return [f"it takes at most {_MOST_TAPS} taps, got {call.taps}"]
        return super().reasons(call)

    def follows_extensions(self, call: WindowT) -> bool:
        return call.zero_edge

    def most_pixels(self, call: WindowT) -> int:
        window = call.window
        longest_padded_side = max(call.image_size) + 2 * max(window.padding)
        longest_window = max(window.kernel) * max(window.dilation)
        farthest_tap = longest_padded_side + max(window.stride) + longest_window
        input_pixels = call.input.shape[0] * math.prod(call.image_size)
        return max(input_pixels, output_pixels(call), farthest_tap)


def tiny_window(call: WindowCall) -> SampleOptions:
    """Options for a probe with the call's kernel.

    They give 11x6 outputs in each of two images. Those 132 pixels fill the longest tile, of 128,
    and a part of another. A volume has two slices of such outputs.
    """
    kernel = call.window.kernel
    rank = len(kernel)  # An image takes the last two numbers of each three.
    return {
        "kernel": kernel,
        "size": tuple(side + more for side, more in zip(kernel, (1, 8, 7)[-rank:])),
        "stride": (1, 1, 2)[-rank:],
        "padding": (0, 1, 2)[-rank:],
        "device": call.input.device,
    }


def output_pixels(call: WindowCall) -> int:
    return call.input.shape[0] * math.prod(call.output_size)


def pixel_tiles(call: WindowCall, tiling: Tiling) -> int:
    return ceil_div(output_pixels(call), tiling.tile_pixels)


def call_sizes(call: WindowCall, tap_parts: int = 1, block_parts: int = 1) -> CallSizes:
    window = call.window
    height, width = call.image_size[-2:]
    out_height, out_width = call.output_size[-2:]
    stride_y, stride_x = window.stride[-2:]
    padding_y, padding_x = window.padding[-2:]
    dilation_y, dilation_x = window.dilation[-2:]
    sizes = CallSizes(
        pixels=output_pixels(call),
        image_pixels=math.prod(call.image_size),
        height=height,
        width=width,
        start=0,
        out_height=out_height,
        out_width=out_width,
        stride_y=stride_y,
        stride_x=stride_x,
        padding_y=padding_y,
        padding_x=padding_x,
        dilation_y=dilation_y,
        dilation_x=dilation_x,
        tap_parts=tap_parts,
        block_parts=block_parts,
    )
    if len(window.kernel) == 2:
        return sizes
    return sizes._replace(
        depth=call.image_size[0],
        out_depth=call.output_size[0],
        stride_z=window.stride[0],
        padding_z=window.padding[0],
        dilation_z=window.dilation[0],
    )
