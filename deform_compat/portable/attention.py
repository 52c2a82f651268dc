"""The portable attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.decomposition import geometry_of, locate, table_of
from deform_compat.operators.attention.levels import read_levels
from deform_compat.operators.attention.samples import PROBES
from deform_compat.operators.base import Gradients, SampleOptions
from deform_compat.operators.gather import Located
from deform_compat.portable.base import PortableBackend
from deform_compat.portable.sampler import Slopes
from deform_compat.portable.tiles import Tile


class PortableAttention(PortableBackend[AttentionCall]):
    image_name = "value"
    positions_name = "locations"
    scale_name = "weights"

    def probes(self, call: AttentionCall) -> Sequence[SampleOptions]:
        return PROBES

    def depth(self, call: AttentionCall) -> int:
        return call.value.shape[3]

    def table(self, call: AttentionCall) -> Tensor:
        if call.value.is_cpu:
            # This raises if the levels do not fit. On another device it would have to wait.
            read_levels(call.spatial_shapes, call.value)
        return table_of(call.value)

    def image_in(self, table: Tensor, call: AttentionCall) -> Tensor:
        return table[1:].view(call.value.shape)  # The first row is the zeros outside the levels.

    def locate(self, tile: Tile[AttentionCall], backward: bool) -> Located:
        """The samples as [N, Q, heads, points]. Their scale is NaN if the levels do not fit."""
        geometry = geometry_of(tile.call)
        samples = locate(tile.table, tile.call, geometry)
        assert samples.scale is not None
        return samples._replace(scale=samples.scale + geometry.poison)

    def coordinate_gradients(
        self, tile: Tile[AttentionCall], samples: Located, slopes: Slopes
    ) -> Gradients:
        geometry = geometry_of(tile.call)
        # A location runs from 0 to 1 across its level, and the slopes are per pixel.
        y, x = slopes.along
        locations = torch.stack([x * geometry.width, y * geometry.height], dim=4)
        assert samples.valueless is not None
        is_off_level = samples.valueless.unsqueeze(4)
        return {"locations": locations.masked_fill(is_off_level, 0), "weights": slopes.scale}


BACKEND = PortableAttention()
