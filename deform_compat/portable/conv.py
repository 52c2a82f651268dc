"""The portable convolution: sample a tile of pixels, multiply by the weight, repeat."""

from __future__ import annotations

import torch
from torch import Tensor

from deform_compat.core.device import device_of
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators.backend import new_gradients
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.decomposition import (
    column_matrices,
    image_of,
    samples_of,
    weight_matrices,
)
from deform_compat.operators.conv.samples import CASES
from deform_compat.operators.table import Samples, crop_table, make_table
from deform_compat.portable.base import PortableBackend
from deform_compat.portable.sampler import Sampler
from deform_compat.portable.tiles import Tile, Tiling, even_slices


class PortableConv(PortableBackend[ConvCall]):
    probes = ({"groups": 2, "offset_groups": 4}, CASES["realistic width"])

    def forward(self, call: ConvCall) -> Tensor:
        tiling = _tiling(call)
        weight = weight_matrices(call, working_dtype(call.input.dtype))
        output = call.input.new_empty(call.output_shape)
        for images in tiling.image_runs():
            table = make_table(image_of(call.input[images], call.offset_groups))
            for tile in tiling.tiles():
                samples = _samples(call, images, tile, tiling)
                columns = Sampler(table, samples, call.image_size).values()
                product = _product(weight, column_matrices(columns, call).transpose(1, 2))
                product = product.view(-1, *samples.shape[:3])
                if call.bias is not None:
                    product += call.bias.reshape(-1, 1, 1, 1)
                _cut(output, images, tile).copy_(product.transpose(0, 1))
        return output

    def backward(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        found = _Backward(call, grad, wanted).run()
        if "bias" in wanted:
            found["bias"] = grad.sum(dim=(0, 2, 3), dtype=working_dtype(grad.dtype))
        return found


class _Backward:
    """Samples each tile again, so the forward need not keep its columns."""

    def __init__(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> None:
        self.call, self.grad, self.tiling = call, grad, _tiling(call)
        self.dtype = working_dtype(call.input.dtype)
        self.weight = weight_matrices(call, self.dtype)
        self.found = new_gradients(call, set(wanted) - {"weight", "bias"})
        self.grad_input, self.grad_offset, _, _, self.grad_mask = map(self.found.get, CONV.names)
        self.grad_weight = self.weight.new_zeros(self.weight.shape) if "weight" in wanted else None

    def run(self) -> Gradients:
        if self.found or self.grad_weight is not None:
            self._add_all_tiles()
        if self.grad_weight is not None:
            by_tap = self.grad_weight.view(len(self.call.weight), *self.call.window.kernel, -1)
            self.found["weight"] = by_tap.permute(0, 3, 1, 2)
        return self.found

    def _add_all_tiles(self) -> None:
        call, tiling = self.call, self.tiling
        for images in tiling.image_runs():
            image = image_of(call.input[images], call.offset_groups)
            table = make_table(image)
            grad_table = None if self.grad_input is None else torch.zeros_like(table)
            for tile in tiling.tiles():
                self._add_tile(table, grad_table, images, tile)
            if self.grad_input is not None and grad_table is not None:
                target = image_of(self.grad_input[images], call.offset_groups)
                target.copy_(crop_table(grad_table, image.shape))

    def _add_tile(
        self, table: Tensor, grad_table: Tensor | None, images: slice, tile: Tile
    ) -> None:
        call, samples = self.call, _samples(self.call, images, tile, self.tiling)
        sampler = Sampler(table, samples, call.image_size)
        grad = _cut(self.grad, images, tile).to(self.dtype).transpose(0, 1)
        grad = grad.reshape(*self.weight.shape[:2], -1).contiguous()
        if self.grad_weight is not None:
            _product(grad, column_matrices(sampler.values(), call), self.grad_weight)
        if grad_table is None and self.grad_offset is None and self.grad_mask is None:
            return
        grad_columns = _product(grad.transpose(1, 2), self.weight).unflatten(2, (call.taps, -1))
        grad_columns = grad_columns.permute(1, 2, 0, 3).reshape(*samples.shape, -1)
        if grad_table is not None:
            sampler.add_table_gradient(grad_columns, grad_table)
        if self.grad_offset is not None:
            for axis, part in enumerate(sampler.position_gradients(grad_columns, call.zero_edge)):
                _store(part, _cut(self.grad_offset, images, tile)[:, axis::2])
        if self.grad_mask is not None:
            part = sampler.dot(sampler.values(masked=False), grad_columns)
            _store(part, _cut(self.grad_mask, images, tile))


def _product(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """``bmm``, added to ``total`` if there is one."""
    length = left.shape[2]
    step = device_of(left).longest_sum or length
    for part in even_slices(length, step):
        pair = (left, right) if length <= step else (left[:, :, part], right[:, part])
        total = torch.bmm(*pair) if total is None else total.baddbmm_(*pair)
    assert total is not None
    return total


def _tiling(call: ConvCall) -> Tiling:
    return Tiling(call, call.input.shape[1], call.offset_groups, call.weight.shape[0])


def _cut(tensor: Tensor, images: slice, tile: Tile) -> Tensor:
    return tensor[images, :, tile.rows, tile.columns]


def _samples(call: ConvCall, images: slice, tile: Tile, tiling: Tiling) -> Samples:
    mask = None if call.mask is None else _cut(call.mask, images, tile)
    piece = call._replace(offset=_cut(call.offset, images, tile), mask=mask)
    return samples_of(piece, tile.origin, tiling.index_dtype)


def _store(per_sample: Tensor, target: Tensor) -> None:
    target.unflatten(1, (per_sample.shape[4], -1)).copy_(per_sample.permute(0, 4, 3, 1, 2))


BACKEND = PortableConv()
