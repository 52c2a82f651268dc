"""Cuts small calls out of a windowed call, so that the reference can check one of any size.

A crop is a block of output pixels with the part of the image that they read. Under an output
gradient that is zero outside the blocks, the call's gradients are the sum of the crops'.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.operators.base import Crop, by_name, in_float64, whole
from deform_compat.operators.window import WindowCall

WHOLE_CALL_BUDGET = 1 << 18  # sampled values
_BLOCK_SIDE = 8

TapPositions = Callable[[Any], Iterable[Sequence[Tensor]]]


def crop_of(call: Any, **places: Any) -> Crop:
    parts = {name: tensor[places[name]] for name, tensor in by_name(call).items() if name in places}
    return Crop(call._replace(**parts), places)


def window_crops(call: WindowCall, channel_axis: int, taps: TapPositions) -> list[Crop]:
    """A small call whole; of a large one, the first, a middle and the last block."""
    lengths = (call.input.shape[0], *call.output_size)
    values = max(math.prod(lengths) * call.input.shape[channel_axis], call.input.numel())
    if values * call.taps <= WHOLE_CALL_BUDGET:
        return whole(call)
    sides = (1, *(min(max(length // 3, 1), _BLOCK_SIDE) for length in call.output_size))
    spare = [length - side for length, side in zip(lengths, sides)]
    corners = {tuple(room * half // 2 for room in spare) for half in range(3)}
    blocks = [[slice(at, at + side) for at, side in zip(c, sides)] for c in sorted(corners)]
    return [_cut(call, channel_axis, taps, *block) for block in blocks]


def _cut(call: Any, channel_axis: int, taps: TapPositions, images: slice, *outputs: slice) -> Crop:
    def place(*pixels: slice) -> tuple[slice, ...]:
        return (images, slice(None), *pixels) if channel_axis == 1 else (images, *pixels)

    def cropped(reads: Sequence[slice]) -> Crop:
        """Negative padding moves the window to where the block begins."""
        starts = zip(call.window.padding, outputs, call.window.stride, reads)
        padding = tuple(pad - at.start * stride + read.start for pad, at, stride, read in starts)
        moved = call._replace(window=call.window._replace(padding=padding))
        block = place(*outputs)
        return crop_of(moved, output=block, input=place(*reads), offset=block, mask=block)

    positions = zip(*taps(in_float64(cropped([slice(0, 0)] * len(outputs)).call)))
    return cropped([_span(torch.stack(axis), n) for axis, n in zip(positions, call.image_size)])


def _span(coordinates: Tensor, length: int) -> slice:
    """With a margin, so that no sample meets an edge that the whole image does not have."""
    start = min(max(math.floor(float(coordinates.min())) - 1, 0), length)
    return slice(start, min(max(math.floor(float(coordinates.max())) + 3, start), length))
