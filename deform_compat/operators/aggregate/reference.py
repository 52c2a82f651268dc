"""The aggregation in float64, one tap at a time."""

from collections.abc import Iterator

from torch import Tensor

from deform_compat.operators.aggregate.call import AggregateCall
from deform_compat.operators.bilinear import bilinear, window_corners


def tap_positions(call: AggregateCall) -> Iterator[tuple[Tensor, Tensor]]:
    """For each tap in turn, y and x as [N, groups, Ho, Wo]."""
    height, width = call.window.kernel
    dilation_y, dilation_x = call.window.dilation
    center_y = dilation_y * (height - 1) // 2
    center_x = dilation_x * (width - 1) // 2
    taps = [(row, column) for column in range(width) for row in range(height)]
    if call.remove_center:
        taps.remove((height // 2, width // 2))

    top, left = window_corners(call)
    offset = call.offset.permute(0, 3, 1, 2).unflatten(1, (call.groups, call.taps, 2))
    scale = call.offset_scale
    for tap, (row, column) in enumerate(taps):
        # The scale stretches the window about its centre. An offset's pair is (x, y).
        y = top + center_y + scale * (row * dilation_y - center_y + offset[:, :, tap, 1])
        x = left + center_x + scale * (column * dilation_x - center_x + offset[:, :, tap, 0])
        yield y, x


def reference(call: AggregateCall) -> Tensor:
    depth = call.input.shape[3] // call.groups
    image = call.input.permute(0, 3, 1, 2).unflatten(1, (call.groups, depth))
    mask = call.mask.permute(0, 3, 1, 2)
    total: Tensor = image.new_zeros(())
    for tap, position in enumerate(tap_positions(call)):
        samples = bilinear(image, position, call.zero_edge)  # [N, groups, D, Ho, Wo]
        total = total + samples * mask[:, tap :: call.taps, None]
    return total.flatten(1, 2).permute(0, 2, 3, 1)
