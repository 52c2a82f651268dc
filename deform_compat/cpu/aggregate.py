"""The cpu back end's aggregation."""

import functools
from collections.abc import Sequence

from torch import Tensor

from deform_compat.core.arguments import Pair
from deform_compat.cpu import gather, library
from deform_compat.operators.aggregate.call import AggregateCall, whole_scale
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import Tensors
from deform_compat.operators.window import Window


class CpuAggregate(Backend[AggregateCall]):
    name = "cpu"

    def reasons(self, call: AggregateCall) -> list[str]:
        height, width = call.image_size
        return library.reasons(call) or library.too_large(
            height * width, call.input.shape[3], call.taps
        )

    def forward(self, call: AggregateCall) -> Tensor:
        return gather.forward(shape_of(call), call[:3], call.output_shape)

    def backward(self, call: AggregateCall, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
        return tuple(gather.backward(shape_of(call), call[:3], grad, wanted))


def shape_of(call: AggregateCall) -> gather.Shape:
    depth, (rows, columns) = call.input.shape[3] // call.groups, call.output_size
    level, origin = _level(call.image_size, call.window, call.remove_center)
    window = {"windowed": 1, "out_width": columns, "scale": call.offset_scale}
    window["whole_scale"] = whole_scale(call)
    window.update(
        zip(("origin_y", "origin_x", "stride_y", "stride_x"), origin + call.window.stride)
    )
    return gather.Shape(rows * columns, call.groups, depth, (level,), tuple(window.items()))


@functools.lru_cache(maxsize=256)
def _level(size: Pair, window: Window, remove_center: bool) -> tuple[gather.Level, Pair]:
    """With the centre of the first window."""
    (kh, kw), _, (ph, pw), (dh, dw) = window
    y, x = dh * (kh - 1) // 2, dw * (kw - 1) // 2
    taps = [(j * dh - y, i * dw - x) for i in range(kw) for j in range(kh)]
    if remove_center:
        del taps[kw // 2 * kh + kh // 2]
    return gather.Level(*size, tuple(taps)), (y - ph, x - pw)


BACKEND = CpuAggregate()
