"""The aggregation on ``grid_sample``.

The image is padded to powers of two. Whole pixels then stay whole on the way to the grid and back,
so the zero offsets that models start with get the right-hand slope.
"""

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.grid_sample.base import OUTSIDE, GridSampleBackend, Operands, by_group, by_output
from deform_compat.operators.aggregate.call import AggregateCall
from deform_compat.operators.aggregate.decomposition import axes_of
from deform_compat.operators.aggregate.samples import PROBES
from deform_compat.operators.backend import Rounding
from deform_compat.operators.base import Gradients
from deform_compat.operators.window import too_long_for_float32


class GridSampleAggregate(GridSampleBackend[AggregateCall]):
    probes = PROBES

    def reasons(self, call: AggregateCall) -> list[str]:
        if too_long := too_long_for_float32(call):
            return too_long
        return super().reasons(call)

    def rounding(self, call: AggregateCall) -> Rounding:
        return Rounding(positions=True)

    def points(self, call: AggregateCall) -> list[int]:
        return [call.taps]

    def operands(self, call: AggregateCall) -> Operands:
        height, width = call.image_size
        padded_height = _padded(height)
        padded_width = _padded(width)

        y, x = [axis.start + axis.offset for axis in axes_of(call)]  # [N, Ho, Wo, groups, taps]
        grid = torch.stack([_on_grid(x, padded_width), _on_grid(y, padded_height)], dim=5)
        # On the grid, a NaN position is merely outside. Its mask carries the NaN to the output.
        mask = call.mask.to(y.dtype).reshape(y.shape)
        is_nan = (y != y) | (x != x)
        mask = mask.masked_fill(is_nan, torch.nan)

        image = call.input.to(y.dtype).permute(0, 3, 1, 2)
        image = image.unflatten(1, (call.groups, -1)).flatten(0, 1)
        image = functional.pad(image, (0, padded_width - width, 0, padded_height - height))
        return Operands(
            maps=[image], grid=by_group(grid.flatten(1, 2)), weights=by_group(mask.flatten(1, 2))
        )

    def gradients(self, call: AggregateCall, grad: Operands) -> Gradients:
        images, height, width, channels = call.input.shape
        (grad_padded,) = grad.maps
        grad_image = grad_padded[:, :, :height, :width].reshape(images, channels, height, width)

        grad_grid = by_output(grad.grid, images)
        scale = 2 * call.offset_scale  # The grid spans 2 along each side of the padded image.
        grad_x = grad_grid[..., 0] * (scale / _padded(width))
        grad_y = grad_grid[..., 1] * (scale / _padded(height))
        return {
            "input": grad_image.permute(0, 2, 3, 1),
            "offset": torch.stack([grad_x, grad_y], dim=4).reshape(call.offset.shape),
            "mask": by_output(grad.weights, images).reshape(call.mask.shape),
        }


def _padded(length: int) -> int:
    """The smallest power of two that covers the length."""
    return 1 << max(length - 1, 0).bit_length()


def _on_grid(position: Tensor, length: int) -> Tensor:
    """From pixels to the grid's range of -1 to 1. A position that does not count moves outside."""
    near = (position > -1) & (position < length)
    normalized = position * (2 / length) + (1 / length - 1)
    return normalized.masked_fill(~near, OUTSIDE)


BACKEND = GridSampleAggregate()
