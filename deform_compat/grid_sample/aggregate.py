"""The aggregation on ``grid_sample``.

The image is padded to powers of two. Whole pixels then stay whole on the way to the grid and back,
so the zero offsets that models start with get the right-hand slope.
"""

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.grid_sample.base import OUTSIDE, GridSampleBackend, Maps, by_group, by_output
from deform_compat.operators.aggregate.call import AggregateCall
from deform_compat.operators.aggregate.decomposition import axes_of
from deform_compat.operators.aggregate.samples import PROBES
from deform_compat.operators.backend import Rounding
from deform_compat.operators.base import Gradients
from deform_compat.operators.window import too_long_for_float32


class GridSampleAggregate(GridSampleBackend[AggregateCall]):
    probes = PROBES

    def reasons(self, call: AggregateCall) -> list[str]:
        return too_long_for_float32(call) or super().reasons(call)

    def rounding(self, call: AggregateCall) -> Rounding:
        return Rounding(positions=True)

    def points(self, call: AggregateCall) -> list[int]:
        return [call.taps]

    def maps(self, call: AggregateCall) -> Maps:
        y, x = (axis.start + axis.offset for axis in axes_of(call))
        (height, width), (rows, columns) = call.image_size, _padded(call)
        grid = torch.stack([_normalized(x, columns), _normalized(y, rows)], dim=5)
        mask = call.mask.to(y.dtype).reshape(y.shape).masked_fill((y != y) | (x != x), torch.nan)
        image = call.input.to(y.dtype).permute(0, 3, 1, 2).unflatten(1, (call.groups, -1))
        image = functional.pad(image.flatten(0, 1), (0, columns - width, 0, rows - height))
        return Maps([image], *[by_group(t.flatten(1, 2)) for t in (grid, mask)])

    def gradients(self, call: AggregateCall, found: Maps) -> Gradients:
        (images, height, width, channels), (rows, columns) = call.input.shape, _padded(call)
        image = found.images[0][:, :, :height, :width].reshape(images, channels, height, width)
        grid, scale = by_output(found.grid, images), 2 * call.offset_scale
        slopes = grid[..., 0] * (scale / columns), grid[..., 1] * (scale / rows)
        return {
            "input": image.permute(0, 2, 3, 1),
            "offset": torch.stack(slopes, dim=4).reshape(call.offset.shape),
            "mask": by_output(found.weights, images).reshape(call.mask.shape),
        }


def _padded(call: AggregateCall) -> list[int]:
    return [1 << max(length - 1, 0).bit_length() for length in call.image_size]


def _normalized(position: Tensor, length: int) -> Tensor:
    near = (position > -1) & (position < length)
    return (position * (2 / length) + (1 / length - 1)).masked_fill(~near, OUTSIDE)


BACKEND = GridSampleAggregate()
