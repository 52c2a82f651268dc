"""The cpu back end's aggregation."""

import functools

from deform_compat.core.arguments import Sizes
from deform_compat.cpu import gather
from deform_compat.operators.aggregate.call import AggregateCall, whole_scale
from deform_compat.operators.window import Window


def shape_of(call: AggregateCall) -> gather.Shape:
    depth, (rows, columns) = call.input.shape[3] // call.groups, call.output_size
    level, origin = _level(call.image_size, call.window, call.remove_center)
    window = {"windowed": 1, "out_width": columns, "scale": call.offset_scale}
    window["whole_scale"] = whole_scale(call)
    window |= zip(("origin_y", "origin_x", "stride_y", "stride_x"), origin + call.window.stride)
    return gather.Shape(rows * columns, call.groups, depth, (level,), tuple(window.items()))


@functools.lru_cache(maxsize=256)
def _level(size: Sizes, window: Window, remove_center: bool) -> tuple[gather.Level, Sizes]:
    """With the centre of the first window."""
    (kh, kw), _, (ph, pw), (dh, dw) = window
    y, x = dh * (kh - 1) // 2, dw * (kw - 1) // 2
    taps = [(j * dh - y, i * dw - x) for i in range(kw) for j in range(kh)]
    if remove_center:
        del taps[kw // 2 * kh + kh // 2]
    return gather.Level(size[0], size[1], tuple(taps)), (y - ph, x - pw)


class CpuAggregate(gather.GatherBackend[AggregateCall]):
    """A probe's verdict is kept by the back end's class, so each operator has its own."""


BACKEND = CpuAggregate(shape_of)
