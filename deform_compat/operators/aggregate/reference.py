"""The aggregation in float64, one tap at a time."""

from collections.abc import Iterator

from torch import Tensor

from deform_compat.operators.aggregate.call import AggregateCall
from deform_compat.operators.bilinear import bilinear, window_corners


def tap_positions(call: AggregateCall) -> Iterator[tuple[Tensor, Tensor]]:
    """For each tap in turn, y and x as [N, groups, Ho, Wo]."""
    (top, left), (kh, kw), (dh, dw) = window_corners(call), call.window.kernel, call.window.dilation
    offset = call.offset.permute(0, 3, 1, 2).unflatten(1, (call.groups, call.taps, 2))
    taps = [(i, j) for i in range(kw) for j in range(kh)]
    if call.remove_center:
        taps.remove((kw // 2, kh // 2))
    ch, cw = dh * (kh - 1) // 2, dw * (kw - 1) // 2
    for k, (i, j) in enumerate(taps):
        yield (
            top + ch + call.offset_scale * (j * dh - ch + offset[:, :, k, 1]),
            left + cw + call.offset_scale * (i * dw - cw + offset[:, :, k, 0]),
        )


def reference(call: AggregateCall) -> Tensor:
    depth = call.input.shape[3] // call.groups
    image = call.input.permute(0, 3, 1, 2).unflatten(1, (call.groups, depth))
    mask = call.mask.permute(0, 3, 1, 2)
    total: Tensor = image.new_zeros(())
    for k, at in enumerate(tap_positions(call)):
        total = total + bilinear(image, at, call.zero_edge) * mask[:, k :: call.taps, None]
    return total.flatten(1, 2).permute(0, 2, 3, 1)
