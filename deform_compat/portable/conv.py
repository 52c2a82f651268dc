"""The portable convolution: sample a tile of pixels, multiply by the weight, repeat.

The product's operands are matrices, one for each weight group:

    weight    [groups, O / groups, taps * C / groups]
    columns   [groups, pixels, taps * C / groups], which are the samples' values

Ho and Wo stand for two axes, or for a volume's three.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from deform_compat.core.cutting import even_slices
from deform_compat.core.device import device_of
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators import gather
from deform_compat.operators.base import Gradients, SampleOptions, Wanted
from deform_compat.operators.conv.call import ConvCall, other_than_channels
from deform_compat.operators.conv.decomposition import (
    column_matrices,
    locate,
    table_of,
    weight_matrices,
)
from deform_compat.operators.conv.samples import CASES, VOLUME_CASES
from deform_compat.operators.gather import Located
from deform_compat.portable import sampler
from deform_compat.portable.base import PortableBackend
from deform_compat.portable.sampler import Slopes
from deform_compat.portable.tiles import Tile


class PortableConv(PortableBackend[ConvCall]):
    ranks = (2, 3)
    channels_first = True
    sums_samples = False

    def probes(self, call: ConvCall) -> Sequence[SampleOptions]:
        cases = VOLUME_CASES if self.rank(call) == 3 else CASES
        return {"groups": 2, "offset_groups": 4}, cases["realistic width"]

    def depth(self, call: ConvCall) -> int:
        return call.input.shape[1] // call.offset_groups

    def rank(self, call: ConvCall) -> int:
        return len(call.window.kernel)

    def table(self, call: ConvCall) -> Tensor:
        return table_of(call)

    def image_in(self, table: Tensor, call: ConvCall) -> Tensor:
        return gather.image_in(table, len(call.input), call.image_size).movedim(-1, 1)

    def locate(self, tile: Tile[ConvCall], backward: bool) -> Located:
        """The samples as [N, Ho, Wo, taps, offset groups], so a pixel's values are [taps, C]."""
        call = tile.call

        def pixels_first(maps: Tensor) -> Tensor:
            by_group = torch.unflatten(maps, 1, (call.offset_groups, call.taps))
            return by_group.movedim((1, 2), (-1, -2)).contiguous()

        # A sample at exactly -1 has at most a slope, so the forward can always leave it out.
        zero_edge = call.zero_edge if backward else True
        return locate(tile.table, call, tile.origin, zero_edge, pixels_first)

    def coordinate_gradients(
        self, tile: Tile[ConvCall], samples: Located, slopes: Slopes
    ) -> Gradients:
        offset = torch.stack([_pixels_last(slope) for slope in slopes.along], dim=3)
        return {"offset": offset, "mask": _pixels_last(slopes.scale)}

    def outputs(self, tile: Tile[ConvCall]) -> Tensor:
        call = tile.call
        columns = _columns(tile, self.locate(tile, backward=False))
        product = _product(weight_matrices(call), columns.transpose(1, 2))
        product = product.view(len(call.weight), len(call.input), -1)  # [O, N, pixels]
        if call.bias is not None:
            product += call.bias.reshape(-1, 1, 1)
        return product.transpose(0, 1)

    def sample_gradient(
        self, tile: Tile[ConvCall], samples: Located, grad: Tensor, found: Gradients
    ) -> Tensor:
        call = tile.call
        weight = weight_matrices(call)
        groups, group_outputs, _ = weight.shape
        grad = grad.transpose(0, 1).reshape(groups, group_outputs, -1).contiguous()
        if "weight" in found:
            _product(grad, _columns(tile, samples), total=found["weight"].view(weight.shape))
        grad_columns = _product(grad.transpose(1, 2), weight)
        by_tap: Tensor = grad_columns.unflatten(2, (call.taps, -1))
        by_pixel = by_tap.permute(1, 2, 0, 3)  # [pixels, taps, groups, C / groups]
        images = len(call.input)
        return by_pixel.reshape(images, *call.output_size, call.taps, call.offset_groups, -1)

    def forward(self, call: ConvCall) -> Tensor:
        return super().forward(_with_weight_channels_last(call))

    def backward(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        call = _with_weight_channels_last(call)
        found = {}
        if "weight" in wanted:
            found["weight"] = call.weight.new_zeros(call.weight.movedim(1, -1).shape)
        if "bias" in wanted:
            found["bias"] = grad.sum(dim=other_than_channels(grad), dtype=call.weight.dtype)
        self.add_gradients(call, grad, wanted, found)
        if "weight" in found:
            found["weight"] = found["weight"].movedim(-1, 1)
        return found


def _pixels_last(values: Tensor) -> Tensor:
    """From the samples' shape to [N, offset groups, taps, Ho, Wo]."""
    return values.movedim((-1, -2), (1, 2))


def _columns(tile: Tile[ConvCall], samples: Located) -> Tensor:
    if samples.valueless is not None:
        # Their weight is zero, but that would still let a NaN in. So they read row 0, the border.
        has_value = samples.valueless.logical_not().to(samples.rows[0].dtype)
        samples = samples._replace(rows=[rows * has_value for rows in samples.rows])
    return column_matrices(sampler.values(tile.table, samples), tile.call)


def _with_weight_channels_last(call: ConvCall) -> ConvCall:
    """Converts the weight once, so that each tile's weight matrices are only a view of it."""
    weight = call.weight.to(working_dtype(call.input.dtype)).movedim(1, -1).contiguous()
    return call._replace(weight=weight.movedim(-1, 1))


def _product(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """``bmm``, added to ``total`` if there is one. A sum that is too long is made in parts."""
    length = left.shape[2]
    longest = device_of(left).longest_sum
    if longest is None or length <= longest:
        return _short_product(left, right, total)
    for part in even_slices(length, longest):
        total = _short_product(left[:, :, part], right[:, part], total)
    assert total is not None
    return total


def _short_product(left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
    return torch.bmm(left, right) if total is None else total.baddbmm_(left, right)


BACKEND = PortableConv()
