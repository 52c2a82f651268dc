"""The portable convolution: sample a tile of pixels, multiply by the weight, repeat."""

from __future__ import annotations

import torch
from torch import Tensor

from deform_compat.core.cutting import even_slices
from deform_compat.core.device import device_of
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators import gather
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.decomposition import (
    column_matrices,
    locate,
    table_of,
    weight_matrices,
)
from deform_compat.operators.conv.samples import CASES
from deform_compat.operators.gather import Located
from deform_compat.portable import sampler
from deform_compat.portable.base import PortableBackend, Tile


class PortableConv(PortableBackend[ConvCall]):
    probes = ({"groups": 2, "offset_groups": 4}, CASES["realistic width"])
    channels_first, sums_samples = True, False

    def depth(self, call: ConvCall) -> int:
        return call.input.shape[1] // call.offset_groups

    def table(self, call: ConvCall) -> Tensor:
        return table_of(call)

    def image_in(self, table: Tensor, call: ConvCall) -> Tensor:
        return gather.image_in(table, len(call.input), call.image_size).permute(0, 3, 1, 2)

    def locate(self, tile: Tile, backward: bool) -> Located:
        """As [N, Ho, Wo, taps, groups], so that a pixel's values are [taps, C]."""
        call, table, origin, _ = tile

        def pixels_first(maps: Tensor) -> Tensor:
            by_group = torch.unflatten(maps, 1, (call.offset_groups, call.taps))
            return by_group.permute(0, 3, 4, 2, 1).contiguous()

        return locate(table, call, origin, call.zero_edge or not backward, pixels_first)

    def gradients(self, tile: Tile, samples: Located, slopes: list[Tensor]) -> list[Tensor]:
        y, x, mask = (slope.permute(0, 4, 3, 1, 2) for slope in slopes)
        return [torch.stack([y, x], dim=3), mask]

    def outputs(self, tile: Tile) -> Tensor:
        call, columns = tile.call, _columns(tile, self.locate(tile, backward=False))
        product = _product(weight_matrices(call), columns.transpose(1, 2))
        product = product.view(-1, len(call.input), *call.output_size)
        if call.bias is not None:
            product += call.bias.reshape(-1, 1, 1, 1)
        return product.transpose(0, 1)

    def through_outputs(self, tile: Tile, at: Located, grad: Tensor, found: Gradients) -> Tensor:
        call, weight = tile.call, weight_matrices(tile.call)
        grad = grad.transpose(0, 1).reshape(*weight.shape[:2], -1).contiguous()
        if "weight" in found:
            _product(grad, _columns(tile, at), found["weight"].view(weight.shape))
        by_tap = _product(grad.transpose(1, 2), weight).unflatten(2, (call.taps, -1))
        shape = (len(call.input), *call.output_size, call.taps, call.offset_groups, -1)
        return by_tap.permute(1, 2, 0, 3).reshape(shape)  # type: ignore[no-any-return]

    def forward(self, call: ConvCall) -> Tensor:
        return super().forward(_with_weight_in_order(call))

    def backward(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        call, found = _with_weight_in_order(call), {}
        if "weight" in wanted:
            found["weight"] = call.weight.new_zeros(call.weight.permute(0, 2, 3, 1).shape)
        if "bias" in wanted:
            found["bias"] = grad.sum(dim=(0, 2, 3), dtype=call.weight.dtype)
        self.add_gradients(call, grad, wanted, found)
        return {k: t.permute(0, 3, 1, 2) if k == "weight" else t for k, t in found.items()}


def _columns(tile: Tile, samples: Located) -> Tensor:
    if samples.valueless is not None:  # their zero weight would let a NaN in
        valued = samples.valueless.logical_not().to(samples.rows[0].dtype)
        samples = samples._replace(rows=[rows * valued for rows in samples.rows])
    return column_matrices(sampler.values(tile.table, samples), tile.call)


def _with_weight_in_order(call: ConvCall) -> ConvCall:
    """Each tile's matrices are then a view."""
    weight = call.weight.to(working_dtype(call.input.dtype)).permute(0, 2, 3, 1).contiguous()
    return call._replace(weight=weight.permute(0, 3, 1, 2))


def _product(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """``bmm``, added to ``total`` if there is one."""
    length = left.shape[2]
    step = device_of(left).longest_sum or length
    for part in even_slices(length, step):
        pair = (left, right) if length <= step else (left[:, :, part], right[:, part])
        total = torch.bmm(*pair) if total is None else total.baddbmm_(*pair)
    assert total is not None
    return total


BACKEND = PortableConv()
