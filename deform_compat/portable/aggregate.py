"""The portable aggregation."""

import torch
from torch import Tensor

from deform_compat.operators import gather
from deform_compat.operators.aggregate.call import AggregateCall
from deform_compat.operators.aggregate.decomposition import locate
from deform_compat.operators.aggregate.samples import PROBES
from deform_compat.operators.gather import Located
from deform_compat.portable.base import PortableBackend, Tile


class PortableAggregate(PortableBackend[AggregateCall]):
    probes = PROBES

    def depth(self, call: AggregateCall) -> int:
        return call.input.shape[3] // call.groups

    def table(self, call: AggregateCall) -> Tensor:
        return gather.table_of(call.input, call.groups)

    def image_in(self, table: Tensor, call: AggregateCall) -> Tensor:
        return gather.image_in(table, len(call.input), call.image_size)

    def locate(self, tile: Tile, backward: bool) -> Located:
        rows, rests, mask, _ = locate(tile.table, tile.call, tile.origin)
        shape = (*mask.shape[:3], tile.call.groups, -1)
        rows, rests = ([t.reshape(shape) for t in each] for each in (rows, rests))
        return Located(rows, rests, mask.reshape(shape), None)

    def gradients(self, tile: Tile, samples: Located, slopes: list[Tensor]) -> list[Tensor]:
        y, x, mask = slopes
        return [torch.stack([x, y], dim=-1) * tile.call.offset_scale, mask]


BACKEND = PortableAggregate()
