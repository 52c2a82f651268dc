"""The portable aggregation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deform_compat.operators import gather
from deform_compat.operators.aggregate.call import AggregateCall
from deform_compat.operators.aggregate.decomposition import locate
from deform_compat.operators.aggregate.samples import PROBES
from deform_compat.operators.base import Gradients, SampleOptions
from deform_compat.operators.gather import Located
from deform_compat.portable.base import PortableBackend
from deform_compat.portable.sampler import Slopes
from deform_compat.portable.tiles import Tile


class PortableAggregate(PortableBackend[AggregateCall]):
    def probes(self, call: AggregateCall) -> Sequence[SampleOptions]:
        return PROBES

    def depth(self, call: AggregateCall) -> int:
        return call.input.shape[3] // call.groups

    def table(self, call: AggregateCall) -> Tensor:
        return gather.table_of(call.input, call.groups)

    def image_in(self, table: Tensor, call: AggregateCall) -> Tensor:
        return gather.image_in(table, len(call.input), call.image_size)

    def locate(self, tile: Tile[AggregateCall], backward: bool) -> Located:
        """The samples as [N, Ho, Wo, groups, taps]."""
        call = tile.call
        samples = locate(tile.table, call, tile.origin)
        assert samples.scale is not None
        shape = (len(call.mask), *call.output_size, call.groups, -1)
        return Located(
            rows=[rows.reshape(shape) for rows in samples.rows],
            rests=[rest.reshape(shape) for rest in samples.rests],
            scale=samples.scale.reshape(shape),
            valueless=None,
        )

    def coordinate_gradients(
        self, tile: Tile[AggregateCall], samples: Located, slopes: Slopes
    ) -> Gradients:
        y, x = slopes.along
        offset = torch.stack([x, y], dim=-1) * tile.call.offset_scale
        return {"offset": offset, "mask": slopes.scale}


BACKEND = PortableAggregate()
