"""The portable aggregation: the convolution's sampling, summed over taps."""

import torch
from torch import Tensor

from deform_compat.operators.aggregate.call import AggregateCall
from deform_compat.operators.aggregate.decomposition import image_of, samples_of
from deform_compat.operators.aggregate.samples import PROBES
from deform_compat.operators.backend import new_gradients
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.operators.table import crop_table, make_table
from deform_compat.portable.base import PortableBackend
from deform_compat.portable.sampler import Sampler
from deform_compat.portable.tiles import Tile, Tiling


class PortableAggregate(PortableBackend[AggregateCall]):
    probes = PROBES

    def forward(self, call: AggregateCall) -> Tensor:
        tiling = _tiling(call)
        output = call.input.new_empty(call.output_shape)
        for images in tiling.image_runs():
            table = make_table(image_of(call.input[images], call.groups))
            for tile in tiling.tiles():
                values = _sampler(call, table, images, tile, tiling).values(summed=call.taps)
                _store(values, _cut(output, images, tile))
        return output

    def backward(self, call: AggregateCall, grad: Tensor, wanted: Wanted) -> Gradients:
        tiling = _tiling(call)
        found = new_gradients(call, wanted)
        grad_input, grad_offset, grad_mask = map(found.get, call.operator.names)
        for images in tiling.image_runs():
            image = image_of(call.input[images], call.groups)
            table = make_table(image)
            grad_table = None if grad_input is None else torch.zeros_like(table)
            for tile in tiling.tiles():
                sampler = _sampler(call, table, images, tile, tiling)
                part = _cut(grad, images, tile).to(table.dtype).unflatten(3, (call.groups, 1, -1))
                if grad_table is not None:
                    sampler.add_table_gradient(part, grad_table)
                if grad_offset is not None:
                    along_y, along_x = sampler.position_gradients(part, call.zero_edge)
                    pairs = torch.stack([along_x, along_y], dim=-1) * call.offset_scale
                    _store(pairs, _cut(grad_offset, images, tile))
                if grad_mask is not None:
                    dots = sampler.dot(sampler.values(masked=False), part)
                    _store(dots, _cut(grad_mask, images, tile))
            if grad_input is not None and grad_table is not None:
                target = image_of(grad_input[images], call.groups)
                target.copy_(crop_table(grad_table, image.shape))
        return found


def _tiling(call: AggregateCall) -> Tiling:
    return Tiling(call, call.input.shape[3], call.groups, call.input.shape[3])


def _cut(tensor: Tensor, images: slice, tile: Tile) -> Tensor:
    return tensor[images, tile.rows, tile.columns]


def _sampler(
    call: AggregateCall, table: Tensor, images: slice, tile: Tile, tiling: Tiling
) -> Sampler:
    piece = call._replace(
        offset=_cut(call.offset, images, tile), mask=_cut(call.mask, images, tile)
    )
    samples = samples_of(piece, tile.origin, tiling.index_dtype)
    return Sampler(table, samples, call.image_size)


def _store(values: Tensor, target: Tensor) -> None:
    target.copy_(values.reshape(target.shape))


BACKEND = PortableAggregate()
