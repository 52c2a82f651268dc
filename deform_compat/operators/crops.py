"""Cuts small calls out of a windowed call, so that the reference can check one of any size.

A crop is a block of output pixels with the part of the image that they read. Under an output
gradient that is zero outside the blocks, the call's gradients are the sum of the crops'.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from deform_compat.operators.base import Call, Crop, Place, whole
from deform_compat.operators.calls import by_name, in_float64
from deform_compat.operators.window import WindowCall

WHOLE_CALL_BUDGET = 1 << 18  # A call that samples no more values than this is not cut.
_LONGEST_BLOCK_SIDE = 8

_WindowCallT = TypeVar("_WindowCallT", bound=WindowCall)
# Gives, for each tap of a float64 call, its samples' coordinates along each axis.
TapPositions = Callable[[_WindowCallT], Iterable[Sequence[Tensor]]]


class _Block(NamedTuple):
    """A part of the output, with all its channels."""

    images: slice
    pixels: Place


def crop_of(call: Call, **places: Place) -> Crop:
    """``places`` has the part to take of "output" and of each tensor that is to be cut."""
    parts = {name: tensor[places[name]] for name, tensor in by_name(call).items() if name in places}
    return Crop(call._replace(**parts), places)


def window_crops(
    call: _WindowCallT, channel_axis: int, taps: TapPositions[_WindowCallT]
) -> list[Crop]:
    """A small call whole. Of a large one: the first, a middle and the last block."""
    output_pixels = call.input.shape[0] * math.prod(call.output_size)
    values_per_tap = max(output_pixels * call.input.shape[channel_axis], call.input.numel())
    if values_per_tap * call.taps <= WHOLE_CALL_BUDGET:
        return whole(call)
    return [_cut(call, block, channel_axis, taps) for block in _blocks(call)]


def _blocks(call: WindowCall) -> list[_Block]:
    """Each lies in one image and takes at most a third of each side, so that none overlap."""
    lengths = (call.input.shape[0], *call.output_size)
    sides = (1, *[min(max(length // 3, 1), _LONGEST_BLOCK_SIDE) for length in call.output_size])
    last = tuple(length - side for length, side in zip(lengths, sides))
    middle = tuple(start // 2 for start in last)
    first = (0,) * len(lengths)
    blocks = []
    for starts in sorted({first, middle, last}):
        images, *pixels = [slice(start, start + side) for start, side in zip(starts, sides)]
        blocks.append(_Block(images, tuple(pixels)))
    return blocks


def _cut(
    call: _WindowCallT, block: _Block, channel_axis: int, taps: TapPositions[_WindowCallT]
) -> Crop:
    # A crop that has no pixels still tells where the block's samples lie in the whole image.
    no_pixels = (slice(0, 0),) * len(block.pixels)
    trial = _crop_reading(call, block, no_pixels, channel_axis).call
    assert isinstance(trial, type(call))
    positions_by_axis = zip(*taps(in_float64(trial)))
    read = tuple(
        _pixels_around(torch.stack(positions), length)
        for positions, length in zip(positions_by_axis, call.image_size)
    )
    return _crop_reading(call, block, read, channel_axis)


def _crop_reading(call: WindowCall, block: _Block, read: Place, channel_axis: int) -> Crop:
    """The call that gives this block of the output from the input's pixels in ``read``."""

    def place(pixels: Place) -> Place:
        if channel_axis == 1:
            return (block.images, slice(None), *pixels)
        return (block.images, *pixels)

    # The padding moves the first window to where the block begins. So it may be negative.
    axes = zip(call.window.padding, call.window.stride, block.pixels, read)
    padding = tuple(
        pad - outputs.start * stride + inputs.start for pad, stride, outputs, inputs in axes
    )
    moved = call._replace(window=call.window._replace(padding=padding))
    in_output = place(block.pixels)
    return crop_of(moved, output=in_output, input=place(read), offset=in_output, mask=in_output)


def _pixels_around(positions: Tensor, length: int) -> slice:
    """It has a margin, so that no sample meets an edge that the whole image does not have."""
    margin = 1
    first_read = math.floor(float(positions.min()))
    last_read = math.floor(float(positions.max())) + 1
    start = min(max(first_read - margin, 0), length)
    stop = min(max(last_read + margin + 1, start), length)
    return slice(start, stop)
