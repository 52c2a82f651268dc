"""The cpu back end's aggregation: a gather with one level, whose queries are the output pixels."""

import functools

from deform_compat.core.arguments import Sizes
from deform_compat.cpu.gather import GatherBackend, GatherNames
from deform_compat.cpu.gather_plan import Level, Shape, Tap, Windows
from deform_compat.operators.aggregate.call import AggregateCall, whole_scale
from deform_compat.operators.window import Window


class CpuAggregate(GatherBackend[AggregateCall]):
    names = GatherNames(value="input", positions="offset", weights="mask")

    def taps_of(self, call: AggregateCall) -> int:
        return call.taps

    def shape_of(self, call: AggregateCall) -> Shape:
        out_height, out_width = call.output_size
        return Shape(
            queries=out_height * out_width,
            heads=call.groups,
            head_channels=call.input.shape[3] // call.groups,
            levels=(_level(call.image_size, call.window, call.remove_center),),
            windows=_windows(call.window, out_width, call.offset_scale, whole_scale(call)),
        )


def _center(window: Window) -> Tap:
    """The window's centre, counted from its top left corner."""
    height, width = window.kernel
    dilation_y, dilation_x = window.dilation
    return Tap(y=dilation_y * (height - 1) // 2, x=dilation_x * (width - 1) // 2)


@functools.lru_cache(maxsize=256)
def _level(image_size: Sizes, window: Window, remove_center: bool) -> Level:
    kernel_height, kernel_width = window.kernel
    dilation_y, dilation_x = window.dilation
    center = _center(window)
    # The operator's taps run down each column of the kernel in turn.
    taps = [
        Tap(y=row * dilation_y - center.y, x=column * dilation_x - center.x)
        for column in range(kernel_width)
        for row in range(kernel_height)
    ]
    if remove_center:
        del taps[kernel_width // 2 * kernel_height + kernel_height // 2]
    height, width = image_size
    return Level(height, width, tuple(taps))


@functools.lru_cache(maxsize=256)
def _windows(window: Window, out_width: int, scale: float, whole_scale: int) -> Windows:
    center = _center(window)
    pad_y, pad_x = window.padding
    stride_y, stride_x = window.stride
    return Windows(
        out_width=out_width,
        origin_y=center.y - pad_y,
        origin_x=center.x - pad_x,
        stride_y=stride_y,
        stride_x=stride_x,
        scale=scale,
        whole_scale=whole_scale,
    )


BACKEND = CpuAggregate()
