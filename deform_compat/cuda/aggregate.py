"""The triton back end for ``deform_aggregate``."""

from typing import Any

from deform_compat.cuda import launch
from deform_compat.cuda.backend import TritonGather, TritonWindowBackend
from deform_compat.cuda.tiling import Specialization, gather_tiling
from deform_compat.operators.aggregate.call import AggregateCall, whole_scale
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.base import by_shapes


@by_shapes
def _plan(call: AggregateCall, *mode: bool) -> tuple[Any, Any, Any]:
    layer = BACKEND.layer(call, *mode)
    tiling = gather_tiling(layer)
    scales = (call.offset_scale, *launch.packed(abs(whole_scale(call))))
    grid = launch.pixel_tiles(call, tiling) * tiling.blocks, 1
    constants = (call.zero_edge, tiling) if mode else (tiling,)
    return grid, (scales, launch.packed_sizes(call)), constants


class TritonAggregate(TritonWindowBackend[AggregateCall], TritonGather[AggregateCall]):
    differentiable = ("input", "offset", "mask")
    plan = staticmethod(_plan)

    def layer(self, call: AggregateCall, *mode: bool) -> Specialization:
        channels, kernel = call.input.shape[3], call.window.kernel
        return Specialization(channels, channels, kernel, call.taps, 1, call.groups, "ieee", *mode)

    def sample_like(self, call: AggregateCall, **options: Any) -> AggregateCall:
        return random_aggregate(
            call.input.shape[3], call.groups, 0.75, call.remove_center, **options
        )


BACKEND = TritonAggregate()
