"""The portable attention."""

import torch
from torch import Tensor

from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.decomposition import geometry_of, locate, table_of
from deform_compat.operators.attention.levels import read_levels
from deform_compat.operators.attention.samples import PROBES
from deform_compat.operators.gather import Located
from deform_compat.portable.base import PortableBackend, Tile


class PortableAttention(PortableBackend[AttentionCall]):
    probes = PROBES

    def depth(self, call: AttentionCall) -> int:
        return call.value.shape[3]

    def table(self, call: AttentionCall) -> Tensor:
        if call.value.is_cpu:  # where a clear error is free
            read_levels(call.spatial_shapes, call.value)
        return table_of(call.value)

    def image_in(self, table: Tensor, call: AttentionCall) -> Tensor:
        return table[1:].view(call.value.shape)

    def locate(self, tile: Tile, backward: bool) -> Located:
        samples = locate(tile.table, tile.call, geometry := geometry_of(tile.call))
        return samples._replace(scale=samples.scale + geometry.poison)

    def gradients(self, tile: Tile, samples: Located, slopes: list[Tensor]) -> list[Tensor]:
        (y, x, weights), geometry = slopes, geometry_of(tile.call)
        pairs = torch.stack([x * geometry.width, y * geometry.height], dim=4)
        return [pairs.masked_fill(samples.valueless.unsqueeze(4), 0), weights]


BACKEND = PortableAttention()
